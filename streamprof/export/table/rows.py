"""Turns tensors into rows.

A row is made when its tensor is freed. If that was live at the peak so far, the row waits for a
higher peak or for the end, to learn `at_peak`.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamprof.events.quick import PlainProduce
from streamprof.export.table.columns import TENSORS, array_of, compacted, packed_integers, table_of
from streamprof.export.table.moments import Moments
from streamprof.export.table.writer import Later, ready
from streamprof.handlers.curve import Ints, int_array
from streamprof.ledger.live import LiveState
from streamprof.ledger.tensor import Tensor

STRETCH = 2**16  # births and frees
MAX_FORMS = 2**13

_AT_PEAK = TENSORS.get_field_index("at_peak")


class _Gathered:
    """Tensors that differ only in numbers and scope have one form. Only its first is kept.

    Keeping them all would push the next ones out of the processor's cache, and triple the time.
    """

    def __init__(self) -> None:
        self.forms: list[Tensor] = []
        self.scopes: dict[str, int] = defaultdict(count().__next__)
        self._codes: dict[object, dict[object, int]] = {}  # by event, then by declaration
        self._numbers = bytearray()
        self._addresses = bytearray()

    def add(self, tensors: list[Tensor]) -> None:
        codes, scopes = self._codes, self.scopes
        numbers: list[int | None] = []
        for tensor in tensors:
            e: Any = tensor.event
            declared = tensor.declaration
            key: object = (type(e) is PlainProduce and e.form) or (
                tensor.account.device, tensor.size, e.name, e.op, e.stack, e.dtype, e.shape,
                e.stream, e.category, e.preexisting,
            )  # fmt: skip
            name: object = None
            if declared is not None:
                name = declared.name
                if declared.category is not None:  # a late one takes the event's category away
                    name = (name, declared.category, e.category)
            try:
                code = codes[key][name]
            except KeyError:
                code = codes.setdefault(key, {})[name] = len(self.forms)
                self.forms.append(tensor)
            scope = scopes[tensor.scope]
            numbers += (tensor.serial, tensor.freed_after, code, scope, e.id, e.t, tensor.ended)
        self._numbers += packed_integers(numbers)
        self._addresses += packed_integers([tensor.address for tensor in tensors], signed=False)

    def numbers(self) -> Ints:
        return np.frombuffer(self._numbers, np.int64).reshape(-1, 7).T

    def addresses(self) -> Any:
        return np.frombuffer(self._addresses, np.uint64)


class RowMaker:
    def __init__(self, live: LiveState, moments: Moments) -> None:
        self._live = live
        self._moments = moments
        self._gathered = _Gathered()
        self._peak_serials: dict[str, int] = {}
        self.peak_orders: dict[str, int] = {}
        self._waiting: dict[str, list[pa.Table]] = defaultdict(list)

    def take_freed(self) -> Iterator[Later]:
        """Call it after each batch of events. Now and then, it gives the rows that are final."""
        moments = self._moments
        gathered = self._gathered
        gathered.add(moments.just_freed)
        moments.frees += len(moments.just_freed)
        moments.just_freed.clear()
        if moments.length >= STRETCH or len(gathered.forms) + len(gathered.scopes) >= MAX_FORMS:
            yield from self._end_stretch()

    def _end_stretch(self) -> Iterator[Later]:
        gathered, self._gathered = self._gathered, _Gathered()
        serials, freed_after, *_ = numbers = gathered.numbers()
        orders, steps = self._moments.close(freed_after.copy())
        for name, device in self._live.devices.items():
            if device.peak_serial > self._peak_serials.get(name, 0):
                self._peak_serials[name] = device.peak_serial
                (order,), _ = self._moments.births(int_array([device.peak_serial])).tolist()
                self.peak_orders[name] = order
                yield from map(ready, self._waiting.pop(name, ()))
        ending = {
            "freed_order": orders,
            "freed_step": steps,
            "at_peak": np.zeros(len(orders), bool),
        }
        rows = self._rows(gathered, numbers, ending)
        may_wait = serials.size and serials.min() <= max(self._peak_serials.values(), default=0)
        yield ready(self._without_waiting(rows())) if may_wait else rows
        self._moments.begin(serials)

    def take_rest(self) -> Iterator[Later]:
        """At the end of the input."""
        yield from self.take_freed()
        yield from self._end_stretch()
        for waiting in self._waiting.values():
            for rows in waiting:
                yield ready(rows.set_column(_AT_PEAK, "at_peak", pa.repeat(True, len(rows))))
        owners = iter(sorted(self._live.owners(), key=attrgetter("serial")))
        while tensors := list(islice(owners, MAX_FORMS)):
            gathered = _Gathered()
            gathered.add(tensors)
            at_peak = [tensor.serial <= tensor.device.peak_serial for tensor in tensors]
            yield self._rows(gathered, gathered.numbers(), {"at_peak": at_peak})

    def _without_waiting(self, rows: pa.Table) -> pa.Table:
        born, freed = (rows[name].to_numpy() for name in ("born_order", "freed_order"))
        final = np.ones(len(rows), bool)
        for device, peak in self.peak_orders.items():
            if (spanning := (born <= peak) & (freed > peak)).any():
                spanning &= pc.equal(rows["device"], device).to_numpy()
                if spanning.any():
                    self._waiting[device].append(compacted(rows.filter(spanning)))
                    final &= ~spanning
        return rows if final.all() else rows.filter(final)

    def _rows(self, gathered: _Gathered, numbers: Ints, ending: dict[str, Any]) -> Later:
        serials, _, codes, scopes, ids, born, freed = numbers
        forms = gathered.forms
        shared: dict[str, list[Any]] = {
            "device": [form.device.name for form in forms],
            "size": [form.size for form in forms],
            "line": [self._live.stacks.line(form.event.stack) for form in forms],
            **{name: list(map(attrgetter(name), forms)) for name in ("name", "category")},
            **{
                name: [getattr(form.event, name) for form in forms]
                for name in ("op", "dtype", "shape", "stack", "stream")
            },
        }
        own = {"id": ids, "born_t": born, "freed_t": freed, "addr": gathered.addresses(), **ending}
        own["born_order"], own["born_step"] = self._moments.births(serials)
        return partial(_table, own, [(shared, codes), ({"scope": list(gathered.scopes)}, scopes)])


def _table(own: dict[str, Any], coded: list[tuple[dict[str, list[Any]], Ints]]) -> pa.Table:
    """Each of `coded` is some columns' few values, and which of them each row has."""
    for columns, codes in coded:
        places = pa.array(codes)
        for name, values in columns.items():
            own[name] = array_of(values, TENSORS.field(name).type).take(places)
    return table_of(TENSORS, own)
