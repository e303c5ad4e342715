"""A leak that has been found, and its words."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from streamprof.analysis.causes.words import about_tensor, site_name
from streamprof.handlers.tensor import Tensor
from streamprof.snapshot.findings import Finding
from streamprof.text import OTHER
from streamprof.units import format_size, plural

SITES_SHOWN = 5

_KEPT = (
    "Look for a list, dict, cache or hook that keeps these tensors, and store .item() or "
    ".detach().cpu() instead, or bound it."
)
_GRAPH = (
    "Many sites that leak together suggest a kept autograd graph: detach the loss or output "
    "that you store or add up, as in total += loss.item()."
)
_REGROWN = (
    "A tensor here is replaced by a larger one again and again, as by torch.cat: cap its length, "
    "or move it off the device."
)


class Leak(NamedTuple):
    scope: str
    line: str
    bytes: int  # leaked so far
    rate: float  # bytes a step
    pattern: str  # what was seen, as a sentence
    example: Tensor
    sites: int = 1
    regrown: bool = False  # it grows by replacement


def shared_scope(scopes: Sequence[str]) -> str:
    """What the scopes have in common, whatever numbers they carry."""
    if len(set(scopes)) == 1:
        return scopes[0]
    paths = [re.sub(r"\d+", "*", scope).split("/") for scope in scopes]
    return "/".join(os.path.commonprefix(paths))


def shared_line(lines: Sequence[str]) -> str:
    return lines[0] if len(set(lines)) == 1 else ""


def leak_findings(device: str, leaks: Sequence[Leak], *, inferred: bool) -> list[Finding]:
    """One finding for each of the fastest leaks, and one for all the others."""
    leaks = sorted(leaks, key=lambda leak: (-leak.rate, leak.scope, leak.line))
    rate, sites = sum(leak.rate for leak in leaks), sum(leak.sites for leak in leaks)
    if len(leaks) > SITES_SHOWN + 1:
        leaks = [*leaks[:SITES_SHOWN], _together(leaks[SITES_SHOWN:])]
    findings = []
    for leak in leaks:
        where = site_name(leak.scope, leak.line)
        if leak.sites > 1:
            where = plural(leak.sites, "site") + (f" in {where}" if leak.scope or leak.line else "")
        evidence = [leak.pattern, f"The latest is {about_tensor(leak.example)}."]
        if len(leaks) > 1:
            evidence.append(f"In all, {sites:,} sites on {device} leak {format_size(rate)} a step.")
        advice = _REGROWN if leak.regrown else _GRAPH if len(leaks) > SITES_SHOWN else _KEPT
        findings.append(
            Finding(
                "leak",
                device,
                leak.bytes,
                f"Leak of {format_size(leak.rate)} a step on {device}, from {where}",
                evidence,
                advice,
                scope=leak.scope,
                line=leak.line if leak.line not in ("", OTHER) else None,
                bytes_per_step=max(round(leak.rate), 1),
                steps_inferred=inferred,
            )
        )
    return findings


def _together(leaks: Sequence[Leak]) -> Leak:
    largest = leaks[0]
    return Leak(
        shared_scope([leak.scope for leak in leaks]),
        shared_line([leak.line for leak in leaks]),
        sum(leak.bytes for leak in leaks),
        sum(leak.rate for leak in leaks),
        f"These are the slower leaks together; the fastest of them loses "
        f"{format_size(largest.rate)} a step, from {site_name(largest.scope, largest.line)}.",
        largest.example,
        sum(leak.sites for leak in leaks),
    )
