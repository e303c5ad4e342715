"""Lifetimes in batches, for the handlers that have `on_lifetimes` or `on_still_live`."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamprof.ledger.handler import Handler
from streamprof.ledger.live import LiveState
from streamprof.ledger.stacks import StackTable
from streamprof.ledger.tensor import DeviceState, Tensor
from streamprof.snapshot import Snapshot


class Lifetime(NamedTuple):
    """One tensor, from its produce until its memory was freed."""

    id: int
    device: str
    size: int
    scope: str
    name: str
    line: str
    category: str | None
    born: int
    freed: int


class Lifetimes:
    """A column for each field of `Lifetime`, made when it is first read. Iterating gives rows.

    Views add no bytes, and are left out. A tensor that is still live has the present as `freed`.
    """

    def __init__(self, tensors: list[Tensor], freed: Sequence[int], stacks: StackTable) -> None:
        self._tensors = tensors
        self._freed = freed
        self._stacks = stacks

    def __len__(self) -> int:
        return len(self._tensors)

    def __iter__(self) -> Iterator[Lifetime]:
        columns = (getattr(self, field) for field in Lifetime._fields)
        plain = (each.tolist() if isinstance(each, np.ndarray) else each for each in columns)
        return map(Lifetime, *plain)

    @cached_property
    def id(self) -> list[int]:
        return [tensor.event.id for tensor in self._tensors]

    @cached_property
    def device(self) -> list[str]:
        return [tensor.account.device.name for tensor in self._tensors]

    @cached_property
    def size(self) -> NDArray[np.int64]:
        return np.array([tensor.size for tensor in self._tensors], np.int64)

    @cached_property
    def scope(self) -> list[str]:
        return [tensor.scope for tensor in self._tensors]

    @cached_property
    def name(self) -> list[str]:
        return [tensor.name for tensor in self._tensors]

    @cached_property
    def line(self) -> list[str]:
        return [self._stacks.line(tensor.event.stack) for tensor in self._tensors]

    @cached_property
    def category(self) -> list[str | None]:
        return [tensor.category for tensor in self._tensors]

    @cached_property
    def born(self) -> NDArray[np.int64]:
        return np.array([tensor.event.t for tensor in self._tensors], np.int64)

    @cached_property
    def freed(self) -> NDArray[np.int64]:
        return np.array(self._freed, np.int64)


class LifetimeFeed(Handler):
    """Reports before its subscribers do, so that they know what is live when their turn comes."""

    def __init__(self, live: LiveState) -> None:
        self._live = live
        self._of_freed: list[Callable[[Lifetimes], None]] = []
        self._of_live: list[Callable[[Lifetimes], None]] = []
        live.batch_listeners.append(self._take_batch)

    def subscribe(self, handler: Handler) -> None:
        for name, takers in (("on_lifetimes", self._of_freed), ("on_still_live", self._of_live)):
            if hasattr(handler, name):
                takers.append(getattr(handler, name))

    def _take_batch(self, device: DeviceState) -> None:
        tensors, ends = device.finished, device.boxes[3::4]
        if not all(map(attrgetter("counted"), tensors)):
            ends = [end for tensor, end in zip(tensors, ends, strict=True) if tensor.counted]
            tensors = [tensor for tensor in tensors if tensor.counted]
        if unplaced := {each: each.ended for each in device.unplaced if each.ended is not None}:
            tensors, ends = [*tensors, *unplaced], [*ends, *unplaced.values()]
        if tensors:
            self._hand_on(self._of_freed, tensors, ends)

    def report(self, snapshot: Snapshot) -> None:
        if self._of_live:
            tensors = sorted(self._live.owners(), key=attrgetter("serial"))
            self._hand_on(self._of_live, tensors, [self._live.clock.now] * len(tensors))

    def _hand_on(
        self, takers: list[Callable[[Lifetimes], None]], tensors: list[Tensor], ends: list[int]
    ) -> None:
        batch = Lifetimes(tensors, ends, self._live.stacks)
        for take in takers:
            take(batch)
