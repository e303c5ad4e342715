"""Disjoint ranges of addresses, each with a value."""

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from msgspec import Struct
from sortedcontainers import SortedDict

ValueT = TypeVar("ValueT")


class Range(Struct, Generic[ValueT], frozen=True, gc=False):
    addr: int
    size: int
    value: ValueT

    @property
    def end(self) -> int:
        return self.addr + self.size


class AddressRanges(Generic[ValueT]):
    """Neighbours stay apart, and a removal may cut through any number of ranges."""

    def __init__(self, ranges: Iterable[Range[ValueT]] = ()) -> None:
        self._by_addr: SortedDict[int, Range[ValueT]] = SortedDict()
        self.bytes = 0
        for each in ranges:
            self.add(each.addr, each.size, each.value)

    def __iter__(self) -> Iterator[Range[ValueT]]:
        """Lowest first."""
        return map(self._by_addr.__getitem__, self._by_addr)

    def __len__(self) -> int:
        return len(self._by_addr)

    def at(self, addr: int) -> Range[ValueT] | None:
        """The range that holds this address."""
        start = next(self._by_addr.irange(maximum=addr, reverse=True), None)
        return None if start is None or self._by_addr[start].end <= addr else self._by_addr[start]

    def add(self, addr: int, size: int, value: ValueT) -> list[Range[ValueT]]:
        """Returns the parts of older ranges that the new one displaced."""
        displaced = self.remove(addr, size)
        self._put(addr, addr + size, value)
        return displaced

    def remove(self, addr: int, size: int) -> list[Range[ValueT]]:
        """Returns the parts that were removed, lowest first."""
        if size <= 0:
            return []
        end, first = addr + size, self.at(addr)
        removed = []
        for start in list(self._by_addr.irange(first.addr if first else addr, end - 1)):
            old = self._by_addr.pop(start)
            self.bytes -= old.size
            self._put(start, addr, old.value)
            self._put(end, old.end, old.value)
            low = max(start, addr)
            removed.append(Range(low, min(old.end, end) - low, old.value))
        return removed

    def without(self, ranges: Iterable[Range[ValueT]]) -> "AddressRanges[ValueT]":
        rest = AddressRanges(self)
        for each in ranges:
            rest.remove(each.addr, each.size)
        return rest

    def _put(self, low: int, high: int, value: ValueT) -> None:
        if low < high:
            self._by_addr[low] = Range(low, high - low, value)
            self.bytes += high - low
