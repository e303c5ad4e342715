"""Turns a running total of bytes into tensors, for sources that do not list what it is made of."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from streamprof.events import TensorProduce, TensorRelease


class RunningTotal:
    """Each rise is a tensor. A fall releases one of that very size, or else the newest ones."""

    def __init__(self, ids: Iterator[int], device: str) -> None:
        self.bytes = 0
        self._ids = ids
        self._device = device
        self._pieces: dict[int, TensorProduce] = {}  # oldest first
        self._by_size: dict[int, list[int]] = defaultdict(list)

    def rise_to(
        self,
        t: int,
        total: int,
        *,
        name: str | None = None,
        category: str | None = None,
        tid: int = 0,
        preexisting: bool = False,
    ) -> list[TensorProduce]:
        if total <= self.bytes:
            return []
        piece = TensorProduce(
            t,
            next(self._ids),
            total - self.bytes,
            device=self._device,
            name=name,
            category=category,
            tid=tid,
            preexisting=preexisting,
        )
        return [self._add(piece)]

    def fall_to(self, t: int, total: int) -> list[TensorProduce | TensorRelease]:
        events: list[TensorProduce | TensorRelease] = []
        while self.bytes > total:
            equal = self._by_size.get(self.bytes - total)
            piece = self._pieces.pop(equal[-1]) if equal else self._pieces.popitem()[1]
            size = piece.size or 0
            self._by_size[size].pop()
            if not self._by_size[size]:
                del self._by_size[size]
            self.bytes -= size
            events.append(TensorRelease(t, piece.id))
            if self.bytes < total:  # only a part of it went
                rest = replace(piece, t=t, id=next(self._ids), size=total - self.bytes)
                events.append(self._add(rest))
        return events

    def _add(self, piece: TensorProduce) -> TensorProduce:
        self._pieces[piece.id] = piece
        self._by_size[piece.size or 0].append(piece.id)
        self.bytes += piece.size or 0
        return piece
