"""What one set of live tensors holds that another does not.

Ids and addresses differ from run to run, so tensors are compared by where they came from.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from msgspec import Struct

from streamprof.ledger.scopes import fold_counters
from streamprof.snapshot import Snapshot
from streamprof.snapshot.holdings import Holdings

_LINE = re.compile(r"(?:.*[/\\])?(?P<file>.*):(?P<number>\d+) \((?P<function>.*)\)", re.DOTALL)


class Change(Struct):
    """The bytes under one scope, source line, category or name."""

    key: str
    before: int
    after: int
    change: int


class HoldingsDiff(Struct):
    """Each table lists what changed, largest change first, and adds up to `change`."""

    before: int
    after: int
    change: int
    by_scope: list[Change]
    by_line: list[Change]
    by_category: list[Change]
    by_name: list[Change]


class DeviceDiff(HoldingsDiff):
    """The change in one device's peak. `before_device` is its name in the first run, if any."""

    before_device: str | None = None
    reserved_before: int | None = None
    reserved_after: int | None = None


def diff_holdings(before: Holdings, after: Holdings) -> HoldingsDiff:
    moved = _moved_lines(before.by_line, after.by_line)
    old_lines = _renamed(before.by_line, lambda line: moved.get(line, line))
    old_scopes, new_scopes = (_renamed(held.by_scope, fold_counters) for held in (before, after))
    return HoldingsDiff(
        before.bytes,
        after.bytes,
        after.bytes - before.bytes,
        by_scope=_changes(old_scopes, new_scopes),
        by_line=_changes(old_lines, after.by_line),
        by_category=_changes(before.by_category, after.by_category),
        by_name=_changes(before.by_name, after.by_name),
    )


def diff_peaks(before: Snapshot, after: Snapshot) -> dict[str, DeviceDiff]:
    """By device, named as in `after`, the largest change first."""
    diffs = {}
    for name, old_name in _paired_devices(before, after).items():
        old = None if old_name is None else before.devices[old_name]
        new = after.devices.get(name)
        held = diff_holdings(old.peak if old else Holdings(), new.peak if new else Holdings())
        diffs[name] = DeviceDiff(
            **{field: getattr(held, field) for field in held.__struct_fields__},
            before_device=old_name,
            reserved_before=old.reserved.peak_bytes if old and old.reserved else None,
            reserved_after=new.reserved.peak_bytes if new and new.reserved else None,
        )
    return dict(sorted(diffs.items(), key=lambda item: -abs(item[1].change)))


def unlike_measures(before: Snapshot, after: Snapshot) -> list[str]:
    """A caution, if the two runs do not count the same bytes."""
    if before.measure and after.measure and before.measure != after.measure:
        return [f"the runs count different bytes: {before.measure}, against {after.measure}"]
    return []


def _paired_devices(before: Snapshot, after: Snapshot) -> dict[str, str | None]:
    """Each device and its earlier name. A job may land on another GPU, such as cuda:3."""
    old, new = ([n for n, d in run.devices.items() if d.peak.count] for run in (before, after))
    gone = [name for name in old if name not in new]
    added = [name for name in new if name not in old]
    pairs: dict[str, str | None] = {name: name if name in old else None for name in new}
    if len(gone) == len(added) == 1:
        return pairs | {added[0]: gone[0]}
    return pairs | {name: name for name in gone}


def _renamed(table: Mapping[str, int], rename: Callable[[str], str]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for key, size in table.items():
        totals[rename(key)] += size
    return totals


def _changes(before: Mapping[str, int], after: Mapping[str, int]) -> list[Change]:
    sides = ((key, before.get(key, 0), after.get(key, 0)) for key in {*before, *after})
    rows = [Change(key, old, new, new - old) for key, old, new in sides if old != new]
    return sorted(rows, key=lambda row: (-abs(row.change), row.key))


def _moved_lines(before: Mapping[str, int], after: Mapping[str, int]) -> dict[str, str]:
    """The new names of lines that an edit has shifted, or that lie in another checkout."""
    new_functions = _by_function(after)
    moved: dict[str, str] = {}
    for function, old in _by_function(before).items():
        new = new_functions.get(function, [])
        by_number = dict(new)
        pairs = [
            {line: line if line in after else by_number.get(number, line) for number, line in old}
        ]
        if len(old) == len(new):
            pairs.append({a: b for (_, a), (_, b) in zip(old, new, strict=True)})
        moved |= max(pairs, key=lambda pairing: _likeness(pairing, before, after))
    return moved


def _likeness(
    pairing: Mapping[str, str], before: Mapping[str, int], after: Mapping[str, int]
) -> tuple[int, int]:
    """The lines whose bytes are unchanged under this pairing, then the bytes that stay."""
    sides = [(before[old], after.get(new, 0)) for old, new in pairing.items()]
    return sum(old == new for old, new in sides), sum(map(min, sides))


def _by_function(table: Mapping[str, int]) -> dict[tuple[str, str], list[tuple[int, str]]]:
    """Source lines in order, under their file's own name and their function."""
    functions = defaultdict(list)
    for line in table:
        if match := _LINE.fullmatch(line):
            functions[match["file"], match["function"]].append((int(match["number"]), line))
    return {function: sorted(lines) for function, lines in functions.items()}
