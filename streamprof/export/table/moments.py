"""The order and the step of each birth and each free.

An order is the count of tensors that have been produced, views too, plus that of frees. So the
ledger's serials and the sequence of frees give all orders, and births need no work of their own.
"""

import numpy as np

from streamprof.base.text import shorten
from streamprof.events import Phase, Step
from streamprof.events.quick import MAX_NAME
from streamprof.export.table.columns import packed_integers
from streamprof.handlers.curve import Ints, int_array
from streamprof.ledger.handler import Handler
from streamprof.ledger.live import LiveState
from streamprof.ledger.tensor import Tensor


class Moments(Handler):
    """Works in stretches: `close` makes the answers for one, and `begin` starts the next."""

    def __init__(self, live: LiveState) -> None:
        self._live = live
        self.just_freed: list[Tensor] = []
        live.free_watchers.append(self.just_freed.append)
        self.frees = 0  # that have been taken off `just_freed`
        self.steps: list[tuple[int, int, int]] = []  # with the time and the order of each
        self.phases: list[tuple[str, int, int]] = []
        self._births = np.zeros((3, 0), np.int64)  # the serial, order and step of what may be live
        self._serial = self._earlier_frees = 0
        self._step_numbers: list[int | None] = [None]
        self._step_orders = [-1]

    @property
    def order(self) -> int:
        return self._live.serial + self.frees + len(self.just_freed)

    @property
    def length(self) -> int:
        """Of the stretch so far."""
        return self.order - self._serial - self._earlier_frees + len(self._step_orders)

    def on_step(self, event: Step) -> None:
        self.steps.append((event.step, event.t, self.order))
        self._step_numbers.append(event.step)
        self._step_orders.append(self.order)

    def on_phase(self, event: Phase) -> None:
        now = self._live.clock.now if self._live.clock.started else 0
        self.phases.append((shorten(event.phase, MAX_NAME), now, self.order))

    def close(self, freed_after: Ints) -> tuple[Ints, Ints]:
        """Takes the serial that was the latest at each free, and gives their orders and steps."""
        serials = np.arange(self._serial, self._live.serial) + 1
        orders = serials + self._earlier_frees + freed_after.searchsorted(serials)
        self._births = np.hstack((self._births, (serials, orders, self._steps_at(orders))))
        freed = freed_after + self._earlier_frees + np.arange(len(freed_after)) + 1
        return freed, self._steps_at(freed)

    def _steps_at(self, orders: Ints) -> Ints:
        numbers = np.frombuffer(packed_integers(self._step_numbers), np.int64)
        return numbers[int_array(self._step_orders).searchsorted(orders) - 1]

    def births(self, serials: Ints) -> Ints:
        """Their orders and their steps."""
        known = self._births[0]
        # Most are of the last stretch, whose serials have no gaps.
        places = np.maximum(serials + (len(known) - 1 - self._live.serial), 0)
        older = np.flatnonzero(known.take(places, mode="clip") != serials)
        places[older] = known.searchsorted(serials[older])
        return self._births[1:].take(places, axis=1)

    def begin(self, freed_serials: Ints) -> None:
        older = self._births[0].searchsorted(self._serial, "right")
        is_live = np.arange(self._births.shape[1]) < older
        is_live[self._births[0].searchsorted(freed_serials[freed_serials <= self._serial])] = False
        young = int_array([tensor.serial for tensor in self._live.owners(self._serial)])
        is_live[older + young - self._serial - 1] = True
        self._births = self._births[:, is_live]
        self._serial, self._earlier_frees = self._live.serial, self.frees
        self._step_numbers, self._step_orders = [self._live.step], [-1]
