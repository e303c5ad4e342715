"""Picks one of the modules that a capture or a dump folder holds."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from streamprof.base.errors import InputError
from streamprof.base.units import format_size

NAMES_SHOWN = 12


class Candidate(NamedTuple):
    label: str  # "jit_f(1234)" in a capture, "module_0007.jit_f" in a folder
    allocated_bytes: int | None  # None without a buffer assignment


def ranked(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The one that allocates most comes first."""
    return sorted(candidates, key=lambda c: (c.allocated_bytes is None, -(c.allocated_bytes or 0)))


def listing(candidates: Sequence[Candidate]) -> str:
    names = [
        label if size is None else f"{label} [{format_size(size)}]"
        for label, size in ranked(candidates)[:NAMES_SHOWN]
    ]
    more = len(candidates) - len(names)
    return ", ".join(names) + (f" and {more:,} more (see heap --list-modules)" if more else "")


def choose(candidates: Sequence[Candidate], wanted: str | None, where: str) -> Candidate:
    """The largest, or the one whose label is, has as a whole part, or contains what is wanted."""
    if not wanted:
        return ranked(candidates)[0]
    whole_part = re.compile(rf"(?:^|[.(]){re.escape(wanted)}(?:$|[.()])")
    matches = (
        [c for c in candidates if c.label == wanted]
        or [c for c in candidates if whole_part.search(c.label)]
        or [c for c in candidates if wanted in c.label]
    )
    if not matches:
        raise InputError(f"{where} has no module {wanted!r}; choose from {listing(candidates)}")
    if len({match.label for match in matches}) > 1:
        raise InputError(f"{wanted!r} fits several modules; choose from {listing(matches)}")
    return ranked(matches)[0]
