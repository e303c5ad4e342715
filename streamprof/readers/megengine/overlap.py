"""Counts overlapping chunks once.

Every live address lies in exactly one piece, and the pieces are what adds bytes. A chunk that
overlaps nothing is its own piece. Any other is only drawn, and gets pieces for the addresses that
are new. When a chunk ends, those that still overlap its pieces inherit them; the bytes keep the
name of the tensor that first held them, as a view's do in a log.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace
from sortedcontainers import SortedDict

from streamprof.events import Event, TensorProduce, TensorRelease


@dataclass(slots=True, eq=False)
class Range:
    """A live chunk."""

    produce: TensorProduce
    low: int
    high: int
    end: float  # when it will be released
    owned: list["_Piece"] = field(default_factory=list)
    shared: set["_Piece"] = field(default_factory=set)  # others' pieces that it overlaps


@dataclass(slots=True, eq=False)
class _Piece:
    id: int
    low: int
    high: int
    origin: TensorProduce
    sharers: set[Range] = field(default_factory=set)


class AddressSpace:
    def __init__(self, new_ids: Iterator[int]) -> None:
        self._new_ids = new_ids
        self._pieces: SortedDict[int, _Piece] = SortedDict()  # by low address

    def produce(self, chunk: Range) -> list[Event]:
        event = chunk.produce
        gaps = self._share(chunk, chunk.low, chunk.high)
        if gaps == [(chunk.low, chunk.high)]:
            self._own(chunk, _Piece(event.id, chunk.low, chunk.high, event))
            return [event]
        return [replace(event, only="draw"), *self._fill(chunk, gaps, event, event.t)]

    def release(self, chunk: Range, t: int) -> list[Event]:
        events: list[Event] = [TensorRelease(t, chunk.produce.id)]
        for piece in chunk.shared:
            piece.sharers.remove(chunk)
        for piece in chunk.owned:
            del self._pieces[piece.low]
            if piece.id != chunk.produce.id:
                events.append(TensorRelease(t, piece.id))
        for piece in chunk.owned:
            # The longest-lived first, so that bytes change hands as rarely as they can.
            for heir in sorted(piece.sharers, key=lambda heir: (-heir.end, heir.produce.id)):
                heir.shared.remove(piece)
                if heir.end > t:
                    gaps = self._share(heir, max(heir.low, piece.low), min(heir.high, piece.high))
                    events += self._fill(heir, gaps, piece.origin, t)
        return events

    def _share(self, chunk: Range, low: int, high: int) -> list[tuple[int, int]]:
        """Joins `chunk` to the pieces between two addresses, and returns the gaps among them."""
        gaps = []
        for start in self._pieces.irange(maximum=high - 1, reverse=True):
            piece = self._pieces[start]
            if piece.high <= low:
                break
            if piece.high < high:
                gaps.append((piece.high, high))
            high = piece.low
            piece.sharers.add(chunk)
            chunk.shared.add(piece)
        return [*gaps, (low, high)] if low < high else gaps

    def _fill(
        self, chunk: Range, gaps: list[tuple[int, int]], origin: TensorProduce, t: int
    ) -> list[TensorProduce]:
        events = []
        for low, high in gaps:
            piece = _Piece(next(self._new_ids), low, high, origin)
            self._own(chunk, piece)
            event = replace(origin, t=t, id=piece.id, size=high - low, addr=None, only="count")
            if event.size != origin.size:
                event.shape = event.strides = None
            events.append(event)
        return events

    def _own(self, chunk: Range, piece: _Piece) -> None:
        self._pieces[piece.low] = piece
        chunk.owned.append(piece)
