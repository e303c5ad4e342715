"""Filters and sorts sessions by a column of their table."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from streamprof.base.paths import natural_order
from streamprof.base.text import shorten
from streamprof.base.units import parse_size
from streamprof.compare.sweep import Run, is_number

_FIELDS = {
    "name": "name",
    "session": "name",
    "group": "group",
    "status": "status",
    "peak": "peak_bytes",
    "peak_bytes": "peak_bytes",
    "start": "start_time_secs",
    "end": "end_time_secs",
}
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
_CONDITION = re.compile(rf"\s*(.+?)\s*({'|'.join(_COMPARISONS)})\s*(.*?)\s*")


def value_of(run: Run, key: str) -> Any:
    """`hparams.KEY` reaches a hyperparameter that is named like one of our columns."""
    if key in _FIELDS:
        return getattr(run, _FIELDS[key])
    value = run.hparams.get(key.removeprefix("hparams."), run.metrics.get(key))
    return None if isinstance(value, float) and math.isnan(value) else value


def check_key(key: str, runs: Sequence[Run]) -> None:
    known = dict.fromkeys(name for run in runs for name in (*run.hparams, *run.metrics))
    if key not in _FIELDS and key not in known and key.removeprefix("hparams.") not in known:
        names = ", ".join(["name", "group", "status", "peak", "start", "end", *known])
        raise ValueError(f"no session has {key!r}; there are {shorten(names, 400)}")


def hparam_named(key: str, runs: Sequence[Run]) -> str:
    known = dict.fromkeys(name for run in runs for name in run.hparams)
    name = key if key in known else key.removeprefix("hparams.")
    if name not in known:
        names = shorten(", ".join(known), 400) or "none"
        raise ValueError(f"no session has the hyperparameter {key!r}; there are {names}")
    return name


def _number(text: str) -> float | None:
    for parse in (int, float, parse_size):
        with suppress(ValueError):
            return parse(text)
    return None


class Condition(NamedTuple):
    key: str
    sign: str
    text: str

    @classmethod
    def parse(cls, text: str) -> "Condition":
        match = _CONDITION.fullmatch(text)
        if match is None or match[3].startswith(("<", ">", "=")):
            raise ValueError(f"{text!r} is not a condition such as batch>=32 or status=success")
        condition = cls(*match.groups())
        if _FIELDS.get(condition.key) == "peak_bytes":
            parse_size(condition.text)
        return condition

    def check(self, runs: Sequence[Run]) -> None:
        """A mistyped number would otherwise just match nothing."""
        check_key(self.key, runs)
        values = [value for run in runs if (value := value_of(run, self.key)) is not None]
        if values and all(map(is_number, values)) and _number(self.text) is None:
            raise ValueError(f"{self.key} is a number, but {self.text!r} is not")

    def holds(self, run: Run) -> bool:
        value, compare = value_of(run, self.key), _COMPARISONS[self.sign]
        if value is None:
            return self.sign == "!="
        if is_number(value):
            number = _number(self.text)
            return self.sign == "!=" if number is None else compare(value, number)
        if isinstance(value, bool):
            return compare(str(value).lower(), self.text.lower())
        if compare in (operator.eq, operator.ne):
            return compare(value == self.text or fnmatchcase(value, self.text), True)
        return compare(natural_order(value), natural_order(self.text))


def in_order(runs: Sequence[Run], keys: Sequence[str]) -> list[Run]:
    """By the first key, then the next. `-KEY` is descending. Sessions without a value come last."""
    ordered = list(runs)
    for signed in reversed(keys):
        values = [(value_of(run, signed.removeprefix("-")), run) for run in ordered]
        known = [pair for pair in values if pair[0] is not None]
        known.sort(key=lambda pair: _sortable(pair[0]), reverse=signed.startswith("-"))
        ordered = [run for _, run in known] + [run for value, run in values if value is None]
    return ordered


def _sortable(value: Any) -> tuple[bool, Any]:
    return (True, natural_order(value)) if isinstance(value, str) else (False, value)
