"""Turns the ledger's births and frees into rows.

Each birth and each free has an order, counted from 1. A row is made when its tensor is freed. If
that was live at the peak so far, the row waits for a higher peak or the end, to learn `at_peak`.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from operator import attrgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamprof.base.text import shorten
from streamprof.events import Phase, Step
from streamprof.events.quick import MAX_NAME
from streamprof.export.table.columns import STEPS, TENSORS, table_of, table_of_rows
from streamprof.handlers.curve import Ints, int_array
from streamprof.ledger.handler import Handler
from streamprof.ledger.live import LiveState
from streamprof.ledger.tensor import Tensor

MOVES_AT_ONCE = 2**14
ROWS_AT_ONCE = 2**13

_AT_PEAK = TENSORS.get_field_index("at_peak")


class _BirthOrders:
    """The order of each live tensor's birth, by its serial."""

    def __init__(self) -> None:
        self._serials = self._orders = int_array([])

    def add(self, serials: Ints, orders: Ints) -> None:
        self._serials = np.concatenate((self._serials, serials))
        self._orders = np.concatenate((self._orders, orders))

    def of(self, serials: Ints) -> Ints:
        return self._orders[self._serials.searchsorted(serials)]

    def forget(self, serials: Ints) -> None:
        rows = self._serials.searchsorted(serials)
        self._serials, self._orders = np.delete(self._serials, rows), np.delete(self._orders, rows)


class RowMaker(Handler):
    def __init__(self, live: LiveState) -> None:
        self._live = live
        self._moves: list[Tensor] = []  # each tensor when it is born, and again when it is freed
        self.allocated = self.freed = self._moves.append  # a method would cost a tenth of a replay
        live.watchers.append(self)
        self.orders = 0  # of the moves that have been taken
        self.peak_orders: dict[str, int] = {}
        self._serial = 0
        self._births = _BirthOrders()
        self._step: int | None = None  # before those in the next list
        self._new_steps: list[tuple[int, int, int]] = []
        self.steps: list[tuple[int, int, int]] = []  # number, time and order
        self.phases: list[tuple[str, int, int]] = []
        self._waiting: dict[str, list[pa.Table]] = defaultdict(list)

    def on_step(self, event: Step) -> None:
        self._new_steps.append((event.step, event.t, self.orders + len(self._moves)))

    def on_phase(self, event: Phase) -> None:
        now = self._live.clock.now if self._live.clock.started else 0
        self.phases.append((shorten(event.phase, MAX_NAME), now, self.orders + len(self._moves)))

    @property
    def is_full(self) -> bool:
        return len(self._moves) + len(self._new_steps) >= MOVES_AT_ONCE

    def take_freed(self) -> Iterator[pa.Table]:
        """The rows that have become final."""
        serials = int_array([tensor.serial for tensor in self._moves])
        orders = np.arange(len(serials)) + self.orders + 1
        highest = np.maximum.accumulate(np.concatenate(([self._serial], serials)))
        is_birth = serials > highest[:-1]
        self._births.add(serials[is_birth], orders[is_birth])
        for device in self._live.devices.values():
            if device.peak_serial > self._serial:
                (order,) = self._births.of(int_array([device.peak_serial])).tolist()
                self.peak_orders[device.name] = order
                yield from self._waiting.pop(device.name, ())

        frees = np.flatnonzero(~is_birth)
        for start in range(0, len(frees), ROWS_AT_ONCE):
            some = frees[start : start + ROWS_AT_ONCE]
            tensors = list(map(self._moves.__getitem__, some.tolist()))
            yield self._without_waiting(self._rows(tensors, serials[some], orders[some]))
        self._births.forget(serials[frees])
        self.orders, self._serial = self.orders + len(serials), int(highest[-1])
        self._moves.clear()
        self.steps += self._new_steps
        self._step, self._new_steps = self._live.step, []

    def take_rest(self) -> Iterator[pa.Table]:
        """At the end of the input."""
        yield from self.take_freed()
        for waiting in self._waiting.values():
            for rows in waiting:
                yield rows.set_column(_AT_PEAK, "at_peak", pa.repeat(True, len(rows)))
        owners = iter(sorted(self._live.owners(), key=attrgetter("serial")))
        while tensors := list(islice(owners, ROWS_AT_ONCE)):
            yield self._rows(tensors, int_array([tensor.serial for tensor in tensors]), None)

    def _without_waiting(self, rows: pa.Table) -> pa.Table:
        born, freed = (rows[name].to_numpy() for name in ("born_order", "freed_order"))
        final = np.ones(len(rows), bool)
        for device, peak in self.peak_orders.items():
            if (spanning := (born <= peak) & (freed > peak)).any():
                spanning &= pc.equal(rows["device"], device).to_numpy()
                if spanning.any():
                    self._waiting[device].append(rows.filter(spanning))
                    final &= ~spanning
        return rows if final.all() else rows.filter(final)

    def _rows(self, tensors: list[Tensor], serials: Ints, freed: Ints | None) -> pa.Table:
        events = [tensor.event for tensor in tensors]
        stacks = [event.stack for event in events]
        lines = {stack: self._live.stacks.line(stack) for stack in set(stacks)}
        columns = {
            "id": [event.id for event in events],
            "device": [tensor.account.device.name for tensor in tensors],
            "size": [tensor.size for tensor in tensors],
            "born_t": [event.t for event in events],
            "born_step": [tensor.step for tensor in tensors],
            "name": [
                t.event.name or (t.declaration and t.declaration.name) or t.event.op
                for t in tensors
            ],
            "category": [tensor.category if tensor.category_code else None for tensor in tensors],
            "scope": [tensor.scope for tensor in tensors],
            "op": [event.op for event in events],
            "line": list(map(lines.__getitem__, stacks)),
            "dtype": [event.dtype for event in events],
            "shape": [event.shape for event in events],
            "addr": [tensor.address for tensor in tensors],
            "born_order": self._births.of(serials),
            "stack": stacks,
            "stream": [event.stream for event in events],
        }
        if freed is None:
            at_peak = [tensor.serial <= tensor.device.peak_serial for tensor in tensors]
            return table_of(TENSORS, {**columns, "at_peak": at_peak})
        steps = table_of_rows(STEPS, [(self._step, 0, 0), *self._new_steps])
        latest_step = steps["start_order"].to_numpy().searchsorted(freed) - 1
        ending = {
            "freed_t": [tensor.ended for tensor in tensors],
            "freed_step": steps["step"].chunk(0).take(latest_step),
            "freed_order": freed,
            "at_peak": pa.repeat(False, len(tensors)),
        }
        return table_of(TENSORS, {**columns, **ending})
