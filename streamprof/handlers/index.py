"""Live tensors in order: by size, by birth and by address."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import islice
from operator import attrgetter
from typing import Any

from sortedcontainers import SortedKeyList

from streamprof.handlers.base import Handler
from streamprof.handlers.live import LiveState
from streamprof.handlers.tensor import DeviceState, Tensor
from streamprof.snapshot import Snapshot

_SERIAL_BITS = 48


class _LazyOrder:
    """A sorted list that takes tensors in only when somebody reads it."""

    def __init__(self, key: Callable[[Tensor], int]) -> None:
        self._sorted: SortedKeyList[Tensor, int] = SortedKeyList(key=key)
        self._waiting: dict[int, Tensor] = {}

    def add(self, tensors: dict[int, Tensor]) -> None:
        self._waiting.update(tensors)

    def remove(self, tensor: Tensor) -> None:
        if self._waiting.pop(tensor.serial, None) is None:
            self._sorted.remove(tensor)

    def current(self) -> "SortedKeyList[Tensor, Any]":
        self._sorted.update(self._waiting.values())
        self._waiting.clear()
        return self._sorted


class _Orders:
    # One integer a key: it is unique, and sorts much faster than a tuple.
    def __init__(self) -> None:
        self.birth = _LazyOrder(attrgetter("serial"))
        self.size = _LazyOrder(lambda t: t.serial - (t.size << _SERIAL_BITS))
        self.address = _LazyOrder(lambda t: t.serial + ((t.address or 0) << _SERIAL_BITS))


class LiveIndex(Handler):
    def __init__(self, live: LiveState, top: int) -> None:
        self._live = live
        self._top = top
        self._orders: dict[DeviceState, _Orders] = defaultdict(_Orders)
        live.survivor_listeners.append(self)

    def survived(self, tensors: list[Tensor]) -> None:
        by_device: dict[DeviceState, dict[int, Tensor]] = defaultdict(dict)
        for tensor in tensors:
            by_device[tensor.account.device][tensor.serial] = tensor
        for device, by_serial in by_device.items():
            orders = self._orders[device]
            for order in (orders.birth, orders.size, orders.address):
                order.add(by_serial)

    def survivor_freed(self, tensor: Tensor) -> None:
        orders = self._orders[tensor.account.device]
        for order in (orders.birth, orders.size, orders.address):
            order.remove(tensor)

    def by_birth(self, device: DeviceState) -> "SortedKeyList[Tensor, int]":
        """Oldest first, keyed by serial."""
        self._live.settle()
        return self._orders[device].birth.current()

    def by_size(self, device: DeviceState) -> Iterable[Tensor]:
        """Largest first; of equal sizes, the oldest."""
        self._live.settle()
        return self._orders[device].size.current()

    def by_address(self, device: DeviceState) -> Iterable[Tensor]:
        """Lowest first, without those that have no address."""
        self._live.settle()
        return (t for t in self._orders[device].address.current() if t.address is not None)

    def at_peak(self, device: DeviceState) -> list[Tensor]:
        """The tensors that were live at the peak, oldest first."""
        survivors = self.by_birth(device).irange_key(max_key=device.peak_serial)
        return sorted([*survivors, *device.freed_since_peak], key=attrgetter("serial"))

    def report(self, snapshot: Snapshot) -> None:
        for name, device in self._live.devices.items():
            result = snapshot.devices[name]
            by_birth = self.by_birth(device)
            result.live_count = len(by_birth)
            result.oldest = [tensor.info() for tensor in islice(by_birth, self._top)]
            result.largest = [tensor.info() for tensor in islice(self.by_size(device), self._top)]
