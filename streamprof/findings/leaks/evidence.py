"""A leak that has been found, and its words."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from streamprof.base.text import OTHER
from streamprof.base.units import format_size, plural
from streamprof.findings.words import about_tensor, callers, site_name
from streamprof.ledger.stacks import StackTable
from streamprof.ledger.tensor import Tensor
from streamprof.snapshot.findings import Finding

MOST_FINDINGS = 5  # on one device
FEWEST_REGROWTHS = 8
_CHIEF_SHARE = 1 / 3
_SITES_LISTED = 4

_KEPT = (
    "Look for a list, dict, cache or hook that keeps these tensors, and store .item() or "
    ".detach().cpu() instead, or bound it."
)
_GRAPH = (
    "Many sites that leak together suggest a kept autograd graph: detach the loss or output "
    "that you store or add up, as in total += loss.item()."
)
REGROWN = (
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


def regrowth(steps: int, size: int) -> str:
    return (
        f"A tensor was replaced by a larger one in {plural(steps, 'step')} or more, "
        f"and has reached {format_size(size)}."
    )


def without_numbers(scope: str) -> str:
    return re.sub(r"\d+", "*", scope)


def shared_scope(scopes: Sequence[str]) -> str:
    """What the scopes have in common, whatever numbers they carry."""
    if len(set(scopes)) == 1:
        return scopes[0]
    paths = [without_numbers(scope).split("/") for scope in scopes]
    alike = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return "/".join(names[0] for names in alike)


def shared_line(lines: Sequence[str]) -> str:
    return lines[0] if len(set(lines)) == 1 else ""


def leak_findings(
    device: str, leaks: Sequence[Leak], stacks: StackTable, *, inferred: bool
) -> list[Finding]:
    """A finding for each leak. Where there are many, all but the chief ones share one."""
    leaks = sorted(leaks, key=lambda leak: (-leak.rate, leak.scope, leak.line))
    rate, sites = sum(leak.rate for leak in leaks), sum(leak.sites for leak in leaks)
    alone = len(leaks)
    if alone > MOST_FINDINGS:
        alone = sum(leak.rate >= _CHIEF_SHARE * rate for leak in leaks)
    findings = [_finding(device, leak, stacks) for leak in leaks[:alone]]
    if leaks[alone:]:
        findings.append(_joint_finding(device, leaks[alone:], stacks))
    for finding in findings:
        finding.steps_inferred = inferred
        if len(findings) > 1:
            total = f"In all, {sites:,} sites on {device} leak {format_size(rate)} a step."
            finding.evidence.append(total)
    return findings


def _finding(device: str, leak: Leak, stacks: StackTable) -> Finding:
    where = site_name(leak.scope, leak.line)
    if leak.sites > 1:
        where = plural(leak.sites, "site") + (f" in {where}" if leak.scope or leak.line else "")
    example = leak.example
    return Finding(
        "leak",
        device,
        leak.bytes,
        f"Leak of {format_size(leak.rate)} a step on {device}, from {where}",
        [leak.pattern, f"Among the latest is {about_tensor(example)}.", *callers(stacks, example)],
        REGROWN if leak.regrown else _KEPT,
        scope=leak.scope,
        line=leak.line if leak.line not in ("", OTHER) else None,
        bytes_per_step=max(round(leak.rate), 1),
    )


def _joint_finding(device: str, leaks: Sequence[Leak], stacks: StackTable) -> Finding:
    together = leaks[0]._replace(
        scope=shared_scope([leak.scope for leak in leaks]),
        line=shared_line([leak.line for leak in leaks]),
        bytes=sum(leak.bytes for leak in leaks),
        rate=sum(leak.rate for leak in leaks),
        sites=sum(leak.sites for leak in leaks),
    )
    finding = _finding(device, together, stacks)
    last = max(leaks, key=lambda leak: leak.example.serial)
    finding.evidence = [
        *(
            f"{format_size(leak.rate)} a step from {site_name(leak.scope, leak.line)}."
            for leak in leaks[:_SITES_LISTED]
        ),
        f"At the first of these: {leaks[0].pattern}",
        f"The tensor made last, which may hold the others, is {about_tensor(last.example)} from "
        f"{site_name(last.scope, last.line)}.",
        *callers(stacks, last.example),
    ]
    finding.advice = _GRAPH
    return finding
