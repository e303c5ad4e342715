"""Live tensors in order: by size, by birth and by address."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import islice
from operator import attrgetter

from sortedcontainers import SortedKeyList

from streamprof.ledger.handler import Handler, Settings
from streamprof.ledger.live import LiveState
from streamprof.ledger.tensor import DeviceState, Tensor
from streamprof.snapshot import Snapshot

_SERIAL_BITS = 48
_MOST_WAITING = 2**15
_MANY = 2**18  # for more tensors than this, memory counts for more than time


class _Order:
    """A sorted list that takes tensors in only when somebody reads it."""

    def __init__(self, key: Callable[[Tensor], int]) -> None:
        self.tensors: SortedKeyList[Tensor, int] = SortedKeyList(key=key)
        self.serial = 0  # it has the live tensors that were born up to here


class _Orders:
    # One integer a key: it is unique, and sorts much faster than a tuple.
    def __init__(self) -> None:
        self.waiting: dict[int, Tensor] = {}  # survivors that no order has yet
        self.birth = _Order(attrgetter("serial"))
        self.size = _Order(lambda t: t.serial - (t.size << _SERIAL_BITS))
        self.address = _Order(lambda t: t.serial + ((t.address or 0) << _SERIAL_BITS))

    def take_waiting(self) -> None:
        if self.waiting:
            self.birth.tensors.update(self.waiting.values())
            self.birth.serial = next(reversed(self.waiting))
            self.waiting = {}

    def current(self, order: _Order) -> "SortedKeyList[Tensor, int]":
        self.take_waiting()
        if order.serial < self.birth.serial:
            order.tensors.update(self.birth.tensors.irange_key(order.serial + 1))
            order.serial = self.birth.serial
        return order.tensors


class LiveIndex(Handler):
    def __init__(self, live: LiveState, settings: Settings) -> None:
        self._live = live
        self._top = settings.top
        self._orders: dict[DeviceState, _Orders] = defaultdict(_Orders)
        self._has_reported = False
        live.survivor_listeners.append(self)

    def survived(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            orders = self._orders[tensor.account.device]
            orders.waiting[tensor.serial] = tensor
            if len(orders.waiting) >= _MOST_WAITING:
                orders.take_waiting()

    def survivor_freed(self, tensor: Tensor) -> None:
        orders = self._orders[tensor.account.device]
        if orders.waiting.pop(tensor.serial, None) is None:
            for order in (orders.birth, orders.size, orders.address):
                if tensor.serial <= order.serial:
                    order.tensors.remove(tensor)

    def _settled(self, device: DeviceState) -> _Orders:
        self._live.settle()
        return self._orders[device]

    def by_birth(self, device: DeviceState) -> "SortedKeyList[Tensor, int]":
        """Oldest first, keyed by serial."""
        orders = self._settled(device)
        return orders.current(orders.birth)

    def by_size(self, device: DeviceState) -> Iterable[Tensor]:
        """Largest first; of equal sizes, the oldest."""
        orders = self._settled(device)
        return orders.current(orders.size)

    def by_address(self, device: DeviceState) -> Iterable[Tensor]:
        """Lowest first, without those that have no address."""
        orders = self._settled(device)
        return (tensor for tensor in orders.current(orders.address) if tensor.address is not None)

    def at_peak(self, device: DeviceState) -> list[Tensor]:
        """The tensors that were live at the peak, oldest first."""
        tensors = list(self.by_birth(device).irange_key(max_key=device.peak_serial))
        if device.freed_since_peak:
            tensors += device.freed_since_peak
            tensors.sort(key=attrgetter("serial"))
        return tensors

    def report(self, snapshot: Snapshot) -> None:
        for name, device in self._live.devices.items():
            result = snapshot.devices[name]
            by_birth = self.by_birth(device)
            result.live_count = len(by_birth)
            result.oldest = [tensor.info() for tensor in islice(by_birth, self._top)]
            if self._has_reported and len(by_birth) < _MANY:  # sorting pays only when asked again
                largest = list(islice(self.by_size(device), self._top))
            else:
                largest = heapq.nlargest(self._top, by_birth, key=attrgetter("size"))
            result.largest = [tensor.info() for tensor in largest]
        self._has_reported = True
