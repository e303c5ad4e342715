"""Places tensors that came without an address, so that they can be drawn."""

from sortedcontainers import SortedList


class Packer:
    """A best-fit allocator over offsets from zero."""

    def __init__(self) -> None:
        self._top = 0
        self._holes: SortedList[tuple[int, int]] = SortedList()  # size, offset
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, size: int) -> int:
        position = self._holes.bisect_left((size, 0))
        if position == len(self._holes):
            self._top += size
            return self._top - size
        room, offset = self._holes[position]
        self._fill(offset, offset + room)
        if room > size:
            self._open(offset + size, offset + room)
        return offset

    def give_back(self, offset: int, size: int) -> None:
        start, end = self._start_of.get(offset, offset), offset + size
        if start < offset:
            self._fill(start, offset)
        if end in self._end_of:
            end = self._end_of[end]
            self._fill(offset + size, end)
        if end == self._top:
            self._top = start
        else:
            self._open(start, end)

    def _open(self, start: int, end: int) -> None:
        self._holes.add((end - start, start))
        self._end_of[start], self._start_of[end] = end, start

    def _fill(self, start: int, end: int) -> None:
        self._holes.remove((end - start, start))
        del self._end_of[start], self._start_of[end]
