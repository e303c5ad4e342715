"""Which rank wrote a file, where its content does not say."""

import re
from collections.abc import Sequence
from pathlib import Path

from streamprof.base.paths import rotated_from, stem

_NO_OTHER_KIND = r"(?<!local[-_])(?<!local)(?<!node[-_])(?<!lora[-_])(?<![dtp]p[-_])"
# The surest first. A local rank repeats on every node, so it counts only if it is unique.
_LABELS = (
    re.compile(rf"{_NO_OTHER_KIND}rank[-_=. ]?(\d{{1,9}})", re.I),
    re.compile(r"(?<![a-z])(?:rank|worker|proc(?:ess)?|replica|r)[-_=. ]?(\d{1,5})(?!\d)", re.I),
)
_NUMBER = re.compile(r"\d+")
_MAX_DIGITS = 5  # longer numbers are times and process ids


def _labelled(name: str, label: re.Pattern[str]) -> int | None:
    found = label.findall(name)
    return int(found[-1]) if found else None


def _numbers(name: str) -> list[int | None]:
    """From the last one back."""
    runs = (run.lstrip("0") or "0" for run in reversed(_NUMBER.findall(stem(name))))
    return [int(run) if len(run) <= _MAX_DIGITS else None for run in runs]


def _distinct(column: Sequence[int | None]) -> bool:
    known = [number for number in column if number is not None]
    return len(set(known)) == len(known) > 0


def _fullest(columns: Sequence[list[int | None]]) -> list[int | None]:
    """The first column, or one that agrees with it and leaves fewer files without a number."""
    agreeing = (
        column
        for column in columns
        if all(first in (None, number) for first, number in zip(columns[0], column, strict=True))
    )
    return min(agreeing, key=lambda column: column.count(None), default=[])


def _guesses(names: Sequence[str]) -> list[int | None]:
    """The number after a word such as `rank`; else the number that tells the files apart."""
    ranks = [_labelled(name, _LABELS[0]) for name in names]
    rest = [name for name, rank in zip(names, ranks, strict=True) if rank is None]
    numbers = list(map(_numbers, rest))
    columns = [
        [row[place] if place < len(row) else None for row in numbers]
        for place in range(max(map(len, numbers), default=0))
    ]
    # Ranks count from zero, so of several telling numbers the smallest is the likeliest.
    columns.sort(key=lambda column: (column.count(None), max(n or 0 for n in column)))
    if len(rest) == 1:  # nothing to tell apart, and `resnet50` is no rank
        apart = re.search(r"(?:^|[-_./])(\d{1,5})$", stem(rest[0]))
        columns = [[int(apart[1])]] if apart else []
    columns.insert(0, [_labelled(name, _LABELS[1]) for name in rest])
    guesses = iter(_fullest([column for column in columns if _distinct(column)]))
    return [next(guesses, None) if rank is None else rank for rank in ranks]


def ranks_in_names(names: Sequence[str]) -> list[int | None]:
    """`trace_0.jsonl.1` has the rank of `trace_0.jsonl`; beside `trace.jsonl`, the 1 is a rank."""
    present: dict[Path | None, str] = {Path(name): name for name in names}
    logs = [present.get(rotated_from(Path(name)), name) for name in names]
    distinct = list(dict.fromkeys(logs))
    ranks = dict(zip(distinct, _guesses(distinct), strict=True))
    if any(ranks[log] is None and log != name for log, name in zip(logs, names, strict=True)):
        return _guesses(names)
    return [ranks[log] for log in logs]
