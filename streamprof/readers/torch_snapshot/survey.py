"""Finds a device's state before its trace: the final state, with the trace undone.

Nothing in the file marks a recording that began mid-run, or a ring that dropped its front. The
blocks that are older than the trace are those that it frees without having allocated them, and the
final ones that it never touches. Segments are found in the same way.
"""

from collections.abc import Iterator
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from streamprof.base.ranges import AddressRanges, Range
from streamprof.readers.torch_snapshot.document import (
    HOST,
    MAX_SIZE,
    Block,
    DeviceRecord,
    Document,
    PoolKey,
    pool_name,
)
from streamprof.readers.torch_snapshot.rows import MISSING, Table

Kinds = NDArray[np.int8]

LATEST_TIME_US = 2**63 // 1000 - 1
_SMALL_SEGMENT = 2 * 2**20
_LARGE_PAGE = 20 * 2**20  # expandable segments of the large pool grow by this much
_MAX_WAITING = 2**18


class Kind(IntEnum):
    ALLOC = 0
    FREE = 1  # requested and completed at once
    FREE_REQUESTED = 2
    FREE_COMPLETED = 3
    SEGMENT_ALLOC = 4
    SEGMENT_MAP = 5
    SEGMENT_FREE = 6
    SEGMENT_UNMAP = 7
    OOM = 8
    USER_DEFINED = 9
    ANNOTATE = 10  # a text for a live block
    SNAPSHOT = 11
    UNKNOWN = 12
    BAD = 13


def kinds_by_code(document: Document) -> Kinds:
    """For each of the memo's codes, the kind of entry that has it as its action."""
    named = {kind.name.lower(): kind for kind in Kind if kind < Kind.UNKNOWN}
    kinds = (
        named.get(value, Kind.UNKNOWN) if isinstance(value, str) else Kind.BAD
        for value in document.memo.values
    )
    return np.fromiter(kinds, np.int8)


def timed(table: Table) -> NDArray[np.bool_]:
    return (table["time_us"] >= 0) & (table["time_us"] <= LATEST_TIME_US)


def unsigned(value: int) -> int:
    return 0 if value == MISSING else int(value) % 2**64


class Survey:
    def __init__(self, document: Document, index: int, kinds: Kinds) -> None:
        self.name = document.device_name(index)
        self.record: DeviceRecord = document.devices[index]
        self.is_host = index == HOST
        self._document = document
        self._kinds = kinds
        self.counts = np.zeros(len(Kind), np.int64)
        self.times: tuple[int, int] | None = None  # the first and the latest, in microseconds
        self.has_stacks = False
        self.marks: set[tuple[int, int, int]] = set()  # stage, name and frames of scope entries
        self.wrapped = False

        self.older_blocks: dict[int, Block] = {}  # by address
        self.final_allocs: dict[int, int] = {}  # the entry that made a final block, to its address
        self._allocs: dict[int, tuple[int, int]] = {}  # the live ones' entry and size, by address
        self._waiting: set[int] = set()
        self._untouched_blocks = dict(self.record.blocks)

        self.older_segments: AddressRanges[PoolKey] = AddressRanges()
        self.segments_at_end: AddressRanges[PoolKey] = AddressRanges()
        self._untouched_segments = AddressRanges(self.record.segments)
        self._used_segments: set[int] = set()

        self.lacks_allocations = self._lacks_allocations()
        document.count("missing_allocations", self.lacks_allocations)
        self._completion_frees = self._lacks_requests()
        for table, table_kinds in self.tables():
            self._count(table, table_kinds)
            self._follow_blocks(table, table_kinds)
            self._follow_segments(table, table_kinds)
            self.counts += np.bincount(table_kinds, minlength=len(Kind))
        self._conclude()

    @property
    def entries(self) -> int:
        return int(self.counts.sum())

    def tables(self) -> Iterator[tuple[Table, Kinds]]:
        for table, kinds in self._stated_tables():
            if self.lacks_allocations:  # or every freed block would count from the start
                kinds[kinds <= Kind.FREE_COMPLETED] = Kind.SNAPSHOT
            elif self._completion_frees:
                kinds[kinds == Kind.FREE_COMPLETED] = Kind.FREE
            yield table, kinds

    def _stated_tables(self) -> Iterator[tuple[Table, Kinds]]:
        for table in self._document.rows.tables(self.record.trace):
            kinds = self._kinds[table["action"]]
            frees = (kinds >= Kind.FREE) & (kinds <= Kind.FREE_COMPLETED)
            sizeless = ~frees & ((table["size"] < 0) | (table["size"] > MAX_SIZE))
            kinds[(kinds < Kind.OOM) & (sizeless | (table["addr"] == MISSING))] = Kind.BAD
            yield table, kinds

    def _lacks_allocations(self) -> bool:
        """Whether `skip_actions` left them out: there is none, yet an address was used again."""
        final = {address for address, block in self.record.blocks.items() if not block.pending}
        seen = {Kind.FREE: final, Kind.FREE_REQUESTED: set(final), Kind.FREE_COMPLETED: set()}
        reused = False
        for table, kinds in self._stated_tables():
            if (kinds == Kind.ALLOC).any():
                return False
            for kind, earlier in () if reused else seen.items():
                addresses = table["addr"][kinds == kind].view(np.uint64).tolist()
                expected = len(earlier) + len(addresses)
                earlier.update(addresses)
                reused |= len(earlier) < expected
        return reused

    def _lacks_requests(self) -> bool:
        """Whether `skip_actions` left requests out, so that a completion is the whole free."""
        allocated: set[int] = set()
        completed = False
        for table, kinds in self._stated_tables():
            if np.isin(kinds, (Kind.FREE, Kind.FREE_REQUESTED)).any():
                return False
            if completed:
                continue
            for address, kind in zip(table["addr"].tolist(), kinds.tolist(), strict=True):
                completed |= kind == Kind.FREE_COMPLETED and address in allocated
                if kind == Kind.ALLOC:
                    allocated.add(address)
        return completed

    def _count(self, table: Table, kinds: Kinds) -> None:
        document = self._document
        document.count("bad_entry", int((kinds == Kind.BAD).sum()))
        if len(unknown := table["action"][kinds == Kind.UNKNOWN]):
            document.count("unknown_action", len(unknown), document.memo.values[unknown[0]][:60])
        if len(times := table["time_us"][timed(table)]):
            first, latest = self.times or (int(times[0]), 0)
            self.times = (first, max(latest, int(times.max())))
        if not self.has_stacks:
            codes = set(table["frames"][kinds == Kind.ALLOC].tolist())
            self.has_stacks = any(document.memo.values[code] for code in codes)
        if not self.entries:
            self.wrapped = bool(kinds[0] == Kind.FREE_COMPLETED)
        self.marks.update(table[kinds == Kind.USER_DEFINED][["stage", "name", "frames"]].tolist())

    def _follow_blocks(self, table: Table, kinds: Kinds) -> None:
        """Only the first and the last entry at each address say anything new.

        A completion ends no live block, even where it is logged after its address was reused.
        """
        rows = np.flatnonzero(kinds <= Kind.FREE_COMPLETED)
        if not len(rows):
            return
        rows = rows[np.argsort(table["addr"][rows], kind="stable")]
        addresses, kinds_there = table["addr"][rows].view(np.uint64), kinds[rows]
        opens = np.concatenate(([True], addresses[1:] != addresses[:-1]))
        firsts = np.flatnonzero(opens)
        ends = np.append(firsts[1:], len(rows)) - 1
        deciding = np.arange(len(rows)) * (opens | (kinds_there != Kind.FREE_COMPLETED))
        decided = np.maximum.accumulate(deciding)[ends]
        lasts = rows[np.where(kinds_there[decided] == Kind.FREE_REQUESTED, ends, decided)]
        columns = (addresses[firsts], rows[firsts], kinds_there[firsts], lasts, kinds[lasts])
        allocs, waiting, offset = self._allocs, self._waiting, self.entries
        if len(waiting) > _MAX_WAITING:  # completions were left out of the recording
            waiting.clear()
        alloc, requested, completed = map(
            int, (Kind.ALLOC, Kind.FREE_REQUESTED, Kind.FREE_COMPLETED)
        )
        sizes = table["size"]
        for address, first, first_kind, last, last_kind in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            self._untouched_blocks.pop(address, None)
            if first == last and first_kind == completed and address in allocs:
                continue
            if not allocs.pop(address, None) and first_kind != alloc and address not in waiting:
                size, stream = int(sizes[first]), unsigned(table["stream"][first])
                block = Block(size if 0 <= size <= MAX_SIZE else 0, stream, first_kind == completed)
                self.older_blocks.setdefault(address, block)
            waiting.discard(address)
            if last_kind == alloc:
                allocs[address] = (offset + last, int(sizes[last]))
            elif last_kind == requested:
                waiting.add(address)
        if not self.record.trace_is_whole:
            holders = map(self.record.segments.at, addresses[firsts].tolist())
            self._used_segments.update(segment.addr for segment in holders if segment)

    def _follow_segments(self, table: Table, kinds: Kinds) -> None:
        for row in np.flatnonzero((kinds >= Kind.SEGMENT_ALLOC) & (kinds < Kind.OOM)).tolist():
            segment = self.segment(table[row], kinds[row])
            self._untouched_segments.remove(segment.addr, segment.size)
            if kinds[row] <= Kind.SEGMENT_MAP:
                self.segments_at_end.add(segment.addr, segment.size, segment.value)
                continue
            removed = self.segments_at_end.remove(segment.addr, segment.size)
            if sum(part.size for part in removed) < segment.size:
                for part in AddressRanges([segment]).without(removed):
                    self.older_segments.add(part.addr, part.size, part.value)

    def segment(self, entry: np.void, kind: int) -> Range[PoolKey]:
        """An entry names no type, and only in new files a pool: the final segment there may."""
        address, size = unsigned(entry["addr"]), int(entry["size"])
        stream, pool_id = unsigned(entry["stream"]), self._document.memo.values[entry["pool_id"]]
        expandable = kind in (Kind.SEGMENT_MAP, Kind.SEGMENT_UNMAP)
        final = self.record.segments.at(address)
        if (
            final
            and final.value.stream == stream
            and (pool_id is None or pool_name(pool_id) == final.value.pool)
            and (expandable or (final.addr, final.size) == (address, size))
        ):
            return Range(address, size, final.value._replace(expandable=expandable))
        if self.is_host:
            return Range(address, size, PoolKey(stream, pool_name(pool_id), None, False))
        small = size % _LARGE_PAGE if expandable else size <= _SMALL_SEGMENT
        key = PoolKey(stream, pool_name(pool_id), "small" if small else "large", expandable)
        return Range(address, size, key)

    def _conclude(self) -> None:
        for address, (entry, size) in self._allocs.items():
            final = self.record.blocks.get(address)
            if final and (final.size == size or not final.exact):
                self.final_allocs[entry] = address
        # What a cut trace has not touched may have come in its lost part, so it waits for the end.
        certain = self.record.trace_is_whole or not self.entries
        if certain:
            self.older_blocks |= self._untouched_blocks
        for segment in self._untouched_segments:
            final_segment = self.record.segments.at(segment.addr)
            if certain or (final_segment and final_segment.addr in self._used_segments):
                self.older_segments.add(segment.addr, segment.size, segment.value)
                self.segments_at_end.add(segment.addr, segment.size, segment.value)
