"""One device's events: its starting state, its trace, and what is left to reach the final state."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np

from streamprof.base.ranges import AddressRanges, Range
from streamprof.events import (
    Event,
    Frame,
    OutOfMemory,
    ReleaseComplete,
    SegmentAlloc,
    SegmentFree,
    Stack,
    TensorDeclare,
    TensorProduce,
    TensorRelease,
)
from streamprof.events.frames import allocation_name
from streamprof.events.tensors import OLDER
from streamprof.readers.torch_snapshot.annotations import Mark, entry_mark
from streamprof.readers.torch_snapshot.document import Block, Document, PoolKey, pool_name
from streamprof.readers.torch_snapshot.rows import MISSING, Table
from streamprof.readers.torch_snapshot.survey import Kind, Kinds, Survey, timed, unsigned
from streamprof.readers.torch_stacks import Use, use_of

_ALLOC, _FREE = int(Kind.ALLOC), int(Kind.FREE)


class Stacks(dict[int, tuple[int | None, str | None]]):
    """A memo code's stack id and tensor name. A stack is defined when it is first asked for."""

    def __init__(self, document: Document) -> None:
        self._memo = document.memo
        self._ids = count(1)
        self._undefined: list[Event] = []
        self.uses: dict[int | None, Use] = {}  # by stack id
        self._codes: dict[int, int] = {}  # by a stack's identity, since hashing it is slow

    def __missing__(self, code: int) -> tuple[int | None, str | None]:
        frames = self._memo.values[code]
        self[code] = (None, None)
        if frames and isinstance(frames, tuple) and all(type(f) is Frame for f in frames):
            stack = Stack(next(self._ids), frames)
            self._undefined.append(stack)
            self.uses[stack.id] = use_of(frames)
            self[code] = (stack.id, allocation_name(frames))
        return self[code]

    def of(self, frames: tuple[Frame, ...]) -> tuple[int | None, str | None]:
        """`frames` must outlive this table, as those of the document's blocks do."""
        if id(frames) not in self._codes:
            self._codes[id(frames)] = self._memo.intern(frames)
        return self[self._codes[id(frames)]]

    def take_definitions(self) -> list[Event]:
        definitions, self._undefined = self._undefined, []
        return definitions


class DeviceReplay:
    """A tensor's id is `first_id` plus the number of its `alloc` entry; other blocks come after."""

    def __init__(self, document: Document, survey: Survey, stacks: Stacks, first_id: int) -> None:
        self._document = document
        self._survey = survey
        self._stacks = stacks
        self._first_id = first_id
        self._spare_ids = count(first_id + survey.entries)
        self._live: dict[int, int] = {}  # ids by address
        self._waiting: dict[int, int] = {}  # the same, of frees that have not completed
        self._final_ids = {first_id + entry: at for entry, at in survey.final_allocs.items()}
        self.ran_backwards = False
        # Only where the file has such entries, since following them costs time.
        self._annotated: set[int] | None = set() if survey.counts[Kind.ANNOTATE] else None
        self._pools = _LatestPools(survey) if survey.counts[Kind.OOM] else None

    def opening(self, t: int) -> list[Event]:
        survey = self._survey
        events: list[Event] = [self._segment(t, part, older=True) for part in survey.older_segments]
        for address, block in sorted(survey.older_blocks.items()):
            events += self._block(t, address, block, older=True)
        return events

    def closing(self, t: int) -> list[Event]:
        """Nothing, where the trace is whole and agrees with the final state."""
        survey, document, final = self._survey, self._document, self._survey.record
        events: list[Event] = []
        mismatches = 0
        if final.segments_are_whole:
            for address, tensor_id in list(self._live.items()):
                block = final.blocks.get(address) if tensor_id in self._final_ids else None
                if block is None or block.pending:
                    events.append(TensorRelease(t, self._live.pop(address), block is not None))
                    mismatches += block is None
                    if block:
                        self._waiting[address] = tensor_id
            for address in list(self._waiting):
                if address not in final.blocks or not final.blocks[address].pending:
                    events.append(ReleaseComplete(t, self._waiting.pop(address)))
            for part in survey.segments_at_end.without(final.segments):
                events.append(SegmentFree(t, survey.name, part.addr, part.size))
                mismatches += 1
        for part in final.segments.without(survey.segments_at_end):
            events.append(self._segment(t, part, older=False))
            mismatches += 1
        for address, block in final.blocks.items():
            if address not in self._live and address not in self._waiting:
                events += self._block(t, address, block, older=False)
                mismatches += not block.pending
        document.count("final_state_mismatch", 0 if document.cut else mismatches)
        return events

    def _segment(self, t: int, part: Range[PoolKey], *, older: bool) -> SegmentAlloc:
        return SegmentAlloc(t, self._survey.name, part.addr, part.size, *part.value, older)

    def _block(self, t: int, address: int, block: Block, *, older: bool) -> list[Event]:
        stack, name = self._stacks.of(block.frames)
        tensor = TensorProduce(
            t,
            next(self._spare_ids),
            block.size,
            address,
            self._survey.name,
            name or (OLDER if older else None),
            stack=stack,
            stream=block.stream or None,
            preexisting=older,
            block=block.whole,
        )
        if block.pending:  # it takes up room, but its owner has already let go
            tensor.only = "draw"
            self._waiting[address] = tensor.id
            return [tensor, TensorRelease(t, tensor.id, pending=True)]
        self._live[address] = tensor.id
        self._leave_room_for_a_name(tensor)
        if block.whole is not None:
            self._final_ids[tensor.id] = address
        return [tensor]

    def _leave_room_for_a_name(self, tensor: TensorProduce) -> None:
        """An annotation can name only a tensor that has no name yet, whatever its operator."""
        if self._annotated is not None:
            tensor.name, tensor.op = None, tensor.name

    def trace(self, start: int, has_times: bool) -> Iterator[list[Any]]:
        """Without times, an entry's number is its time."""
        latest = self._survey.times[0] * 1000 if self._survey.times else start
        number = 0
        for table, kinds in self._whole_frees():
            numbers = np.arange(number, number + len(table))
            number += len(table)
            times = numbers + 1
            if has_times:
                known = timed(table)
                stated = np.where(known, table["time_us"], 0) * 1000
                times = np.maximum(np.maximum.accumulate(stated), latest)
                self.ran_backwards |= bool((known & (stated < times)).any())
                latest = int(times[-1])
            yield self._events(table, kinds, times, numbers + self._first_id)

    def _whole_frees(self) -> Iterator[tuple[Table, Kinds]]:
        """Makes one free of a request and the completion that follows it at once."""
        held: tuple[Table, Kinds] | None = None
        for table, kinds in self._survey.tables():
            if held:
                table, kinds = np.concatenate((held[0], table)), np.concatenate((held[1], kinds))
            pairs = np.flatnonzero(
                ((kinds[:-1] == Kind.FREE_REQUESTED) | (kinds[:-1] == Kind.FREE))
                & (kinds[1:] == Kind.FREE_COMPLETED)
                & (table["addr"][:-1] == table["addr"][1:])
            )
            kinds[pairs], kinds[pairs + 1] = Kind.FREE, Kind.SNAPSHOT
            if not self._survey.counts[Kind.FREE_COMPLETED]:
                kinds[kinds == Kind.FREE_REQUESTED] = Kind.FREE
            held = table[-1:], kinds[-1:]
            if len(table) > 1:
                yield table[:-1], kinds[:-1]
        if held:
            yield held

    def _events(self, table: Table, kinds: Kinds, times: Any, ids: Any) -> list[Any]:
        rows = np.flatnonzero(kinds < Kind.SNAPSHOT)
        streams = np.where(table["stream"] == MISSING, 0, table["stream"]).view(np.uint64)
        addresses = table["addr"].astype(np.uint64)
        columns = (kinds, times, ids, addresses, table["size"], table["frames"], streams)
        live, waiting, stacks, final_ids = self._live, self._waiting, self._stacks, self._final_ids
        device, first_id = self._survey.name, int(ids[0])
        events: list[Any] = []
        for kind, t, own_id, address, size, frames, stream in zip(
            *(column[rows].tolist() for column in columns), strict=True
        ):
            if kind == _ALLOC:
                if address in live or address in waiting:
                    events.append(self._evict(t, address))
                live[address] = own_id
                stack, name = stacks[frames]
                tensor = TensorProduce(t, own_id, size, address, device, name, stack=stack)
                if stream:
                    tensor.stream = stream
                if own_id in final_ids:
                    tensor.block = self._survey.record.blocks[address].whole
                events.append(tensor)
            elif kind == _FREE and address in live:
                events.append(TensorRelease(t, live.pop(address)))
            elif event := self._other(kind, t, address, table[own_id - first_id]):
                events.append(event)
        codes = table["user_metadata"]
        distinct = {int(codes[0]), *codes[codes != codes[0]].tolist()}
        texts = map(self._document.memo.values.__getitem__, distinct)
        if self._pools or self._annotated is not None or any(texts):
            self._add_details(events, table, first_id)
        return events

    def _add_details(self, events: list[Any], table: Table, first_id: int) -> None:
        values, codes = self._document.memo.values, table["user_metadata"].tolist()
        for event in events:
            if type(event) is TensorProduce:
                self._leave_room_for_a_name(event)
                if (text := values[codes[event.id - first_id]]) and isinstance(text, str):
                    event.scope = text
            if self._pools:
                self._pools.follow(event)

    def _evict(self, t: int, address: int) -> Event:
        if address in self._waiting:
            return ReleaseComplete(t, self._waiting.pop(address))
        self._document.count("missing_free")
        return TensorRelease(t, self._live[address])

    def _other(self, kind: int, t: int, address: int, entry: np.void) -> Event | Mark | None:
        device = self._survey.name
        if kind == Kind.FREE_COMPLETED:
            waiting = self._waiting.pop(address, None)
            return None if waiting is None else ReleaseComplete(t, waiting)
        if kind <= Kind.FREE_REQUESTED:
            if address not in self._live:
                self._document.count("unmatched_free")
                return None
            release = TensorRelease(t, self._live.pop(address), kind == Kind.FREE_REQUESTED)
            if release.pending:
                self._waiting[address] = release.id
            return release
        if kind <= Kind.SEGMENT_MAP:
            return self._segment(t, self._survey.segment(entry, kind), older=False)
        if kind <= Kind.SEGMENT_UNMAP:
            return SegmentFree(t, device, address, int(entry["size"]))
        if kind == Kind.USER_DEFINED:
            return entry_mark(self._document, t, entry)
        values = self._document.memo.values
        if kind == Kind.ANNOTATE:
            return self._name(t, address, values[entry["user_metadata"]])
        pool_id = values[entry["pool_id"]]
        size, free = int(entry["size"]), int(entry["device_free"])
        return OutOfMemory(
            t,
            device,
            size if size >= 0 else None,
            free if free >= 0 else None,
            unsigned(entry["stream"]),
            stack=self._stacks[int(entry["frames"])][0],
            pool=pool_name(pool_id),
            pool_inferred=pool_id is None,
        )

    def _name(self, t: int, address: int, text: object) -> TensorDeclare | None:
        """A block's first annotation becomes its name."""
        tensor_id, annotated = self._live.get(address), self._annotated or set()
        if tensor_id is None or tensor_id in annotated or not (text and isinstance(text, str)):
            return None
        if len(annotated) > 2 * len(self._live):
            annotated &= set(self._live.values())
        annotated.add(tensor_id)
        self._annotated = annotated
        return TensorDeclare(t, tensor_id, text)


class _LatestPools:
    """Older entries name no pool. A failed request was in that of its stream's last one."""

    def __init__(self, survey: Survey) -> None:
        self._segments = AddressRanges(survey.older_segments)
        self._addresses: dict[int, int] = {}  # of each stream's last allocation

    def follow(self, event: object) -> None:
        if type(event) is TensorProduce:
            self._addresses[event.stream or 0] = event.addr or 0
        elif type(event) is SegmentAlloc:
            self._segments.add(event.addr, event.size, PoolKey(0, event.pool, None, False))
        elif type(event) is OutOfMemory and event.pool_inferred:
            stream = event.stream or 0
            found = self._segments.at(self._addresses.get(stream, -1))
            event.pool = found.value.pool if found else None
            event.pool_inferred = event.pool is not None
