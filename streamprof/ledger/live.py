"""The ledger of live tensors, which the other handlers read.

This is the hot path. Most tensors die young, so an event costs a few dictionary operations
here, and other handlers learn of it in the cheapest way that serves them:

- `batch_listeners` get a device's finished lifetimes, hundreds at a time, for NumPy;
- `survivor_listeners` get only the tensors that are still live when someone calls `settle`;
- `birth_watchers` and `free_watchers` get each at once, and join only when the input needs it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from operator import attrgetter
from typing import Any, Protocol

from msgspec.structs import replace

from streamprof.base.errors import InputError
from streamprof.base.text import OTHER
from streamprof.events import (
    EVENT_TYPES,
    DeviceInfo,
    Operator,
    Step,
    TensorDeclare,
    TensorProduce,
    TensorRelease,
    TensorUse,
)
from streamprof.events.base import INT64_MAX, NO_TIME, TimedEvent
from streamprof.events.quick import MAX_NAME, PlainProduce, UnreadOperator
from streamprof.ledger.compact import Compactor
from streamprof.ledger.declarations import Declarations
from streamprof.ledger.extent import cut_texts
from streamprof.ledger.handler import Handler
from streamprof.ledger.resolution import Resolution
from streamprof.ledger.scopes import ScopeNode, ScopeStacks, fold_counters
from streamprof.ledger.sharing import Sharing
from streamprof.ledger.stacks import StackTable
from streamprof.ledger.tensor import Clock, DeviceState, ScopeAccount, Tensor
from streamprof.snapshot import Device, Snapshot
from streamprof.snapshot.anomalies import Anomalies

MAX_DEVICES = 256
MAX_PENDING = 2**16
MAX_CATEGORIES = 16  # curves in the timeline

_BOOKED_KINDS = (TensorDeclare, TensorProduce, TensorRelease, TensorUse)
_DETAIL_KINDS = frozenset(k for k in EVENT_TYPES.values() if "detail" in k.__struct_fields__)

Dispatch = Mapping[type, Callable[[Any], None]]


class SurvivorListener(Protocol):
    def survived(self, tensors: list[Tensor]) -> None: ...
    def survivor_freed(self, tensor: Tensor) -> None: ...


class LiveState(Handler):
    def __init__(self) -> None:
        self.clock = Clock()
        self.anomalies = Anomalies()
        self.resolution = Resolution()
        self.compactor = Compactor()
        self.scopes = ScopeStacks(self.anomalies)
        self.names = Declarations(self.anomalies)
        self.stacks = StackTable(self.anomalies)
        self.devices: dict[str, DeviceState] = {}
        self.tensors: dict[int, Tensor] = {}  # by id, in the order of birth, views too
        self.pending: dict[int, Tensor] = {}  # released, but not yet reusable; by id
        self.categories: dict[str | None, int] = {None: 0}
        self.step: int | None = None
        self.serial = 0
        self.saw_use = False

        self.batch_listeners: list[Callable[[DeviceState], None]] = []
        self.survivor_listeners: list[SurvivorListener] = []
        self.birth_watchers: list[Callable[[Tensor], object]] = []
        self.free_watchers: list[Callable[[Tensor], object]] = []
        # Of each call that follows a use, with its ids, unless its name is the next expected one.
        self.expected_calls: Iterator[str] = iter(())
        self.use_watchers: list[Callable[[Any, Sequence[int]], None]] = []
        self.device_listeners: list[Callable[[DeviceState], None]] = []  # of each new one
        self.restart_listeners: list[Callable[[], None]] = []  # of `restart_peaks`
        self.begin_slice: Callable[[int], int] = lambda now: INT64_MAX  # gives the slice's end

        self._slice_end = NO_TIME
        self._latest_use = TensorUse(NO_TIME, ())
        self._settled_serial = 0
        self._sharing = Sharing(self.tensors, self.anomalies)

    def __del__(self) -> None:
        for device in self.devices.values():
            device.drop_tensors()

    def device(self, name: str) -> DeviceState:
        if name not in self.devices:
            if len(self.devices) >= MAX_DEVICES:
                raise InputError(f"more than {MAX_DEVICES} devices; write one log for each process")
            self.devices[name] = DeviceState(name)
            self.resolution.share_among(len(self.devices))
            for listener in self.device_listeners:
                listener(self.devices[name])
        return self.devices[name]

    def on_device(self, event: DeviceInfo) -> None:
        device = self.device(event.device)
        device.capacity = event.capacity or device.capacity
        device.model = event.model or device.model

    def on_step(self, event: Step) -> None:
        self.step = event.step

    def apply(self, events: Sequence[Any], dispatch: Dispatch) -> None:  # noqa: C901
        """Applies declares, produces, releases and uses, and dispatches each event afterwards.

        It is one loop because a call for each event would cost a fifth of a whole replay.
        """
        clock, tensors, categories = self.clock, self.tensors, self.categories
        birth_watchers, free_watchers = self.birth_watchers, self.free_watchers
        on_operator = dispatch.get(Operator)
        waiting, retiring, retired = self.names.waiting, self.names.retiring, self.names.retired
        innermost, no_scope = self.scopes.innermost, self.scopes.root
        now, slice_end, saw_use = clock.now, self._slice_end, self.saw_use
        new_tensor, serial, last_use = self.compactor.new_tensor, self.serial, self._latest_use
        clock.events += len(events)
        is_followed = not dispatch.keys().isdisjoint(_BOOKED_KINDS)
        for event in self._announced(events, dispatch) if is_followed else events:
            kind = type(event)
            if kind is PlainProduce or kind is TensorProduce:
                if event.t < now or (now := event.t) >= slice_end:
                    now, slice_end = self._advance(event, now)
                tensor_id = event.id
                if tensor_id in tensors:
                    self._release_older(tensor_id, now)
                declaration = waiting.pop(tensor_id, None)
                if declaration is None and (retiring or tensor_id in retired):
                    declaration = self.names.recall(tensor_id)
                node, name = innermost.get(event.tid, no_scope), event.device
                if kind is TensorProduce:
                    node, name = self._home(event, node)
                home = node.accounts.get(name) or self._open_account(node, name)
                self.serial = serial = serial + 1
                size, device, code = event.size, home.device, 0
                category = event.category
                if category or (declaration is not None and (category := declaration.category)):
                    code = categories.get(category) or self._category_code(category)
                tensor = tensors[tensor_id] = new_tensor(
                    event,
                    declaration,
                    size,
                    event.addr,
                    serial,
                    node.path,
                    home,
                    self.step,
                    code,
                )
                if kind is TensorProduce:
                    if event.preexisting:
                        tensor.category_code = code = self._category_code(tensor.category)
                    if not self._sharing.place(tensor):
                        continue
                    size = tensor.size
                if 0 < code < len(device.by_category):
                    device.by_category[code] += size
                elif code:
                    device.count_category(code, size)
                home.live_bytes = held = home.live_bytes + size
                if held > home.peak_bytes:
                    home.peak_bytes = held
                device.live_bytes = total = device.live_bytes + size
                if total > device.slice_high:
                    device.slice_high = total
                    if device.by_category:
                        device.by_category_at_high = tuple(device.by_category)
                if total > device.high_water:
                    device.high_water = total
                    if total > device.peak_bytes:
                        device.set_peak(tensor)
                if total > device.phase_high:
                    device.phase_high, device.phase_tensor = total, tensor
                if saw_use:
                    device.born.append(tensor)
                    device.levels.append(total)
                if birth_watchers:
                    for watcher in birth_watchers:
                        watcher(tensor)

            elif kind is TensorRelease:
                if event.t < now or (now := event.t) >= slice_end:
                    now, slice_end = self._advance(event, now)
                freed = tensors.pop(event.id, None)
                if freed is None:
                    self.anomalies.repaired(
                        "unknown_release", "a release named no live tensor and was ignored"
                    )
                    continue
                if freed.declaration is not None:
                    retiring.append(freed.declaration)
                if event.pending:
                    self._await_completion(freed)
                if freed.holders and (freed := self._sharing.let_go(freed, now)) is None:
                    continue
                freed.freed_after = serial
                size, address, account = freed.size, freed.address, freed.account
                account.live_bytes -= size
                device = account.device
                device.live_bytes = total = device.live_bytes - size
                if total < device.slice_low:
                    device.slice_low = total
                if freed.category_code:
                    device.by_category[freed.category_code] -= size
                if address is None:
                    freed.ended = now
                    device.unplaced.append(freed)
                else:
                    device.finished.append(freed)
                    device.boxes += (address, size, freed.event.t, now)
                if saw_use and freed.last_use is not None and freed.last_use[0] < serial:
                    device.idled.append((freed, serial))
                if freed.serial <= self._settled_serial:
                    for listener in self.survivor_listeners:
                        listener.survivor_freed(freed)
                if freed.serial <= device.peak_serial:
                    device.freed_since_peak.append(freed)
                if free_watchers:
                    freed.ended = now
                    for watcher in free_watchers:
                        watcher(freed)

            elif kind is TensorDeclare:
                if event.t < now:
                    self._advance(event, now)
                now, tensor_id = event.t, event.id
                if len(event.name) > MAX_NAME or (
                    event.category and len(event.category) > MAX_NAME
                ):
                    cut_texts(event, self.anomalies)
                # With another name, it is meant for the id's next tensor.
                if tensor_id in tensors and tensors[tensor_id].given_name in ("", event.name):
                    now, slice_end = self._advance(event, now)
                    self._redeclare(tensors[tensor_id], event)
                else:
                    waiting[tensor_id] = event

            elif kind is UnreadOperator or kind is Operator:
                now = event.t if event.t >= now else self._advance(event, now)[0]
                if event.detail:
                    clock.events -= 1
                if now == last_use.t and event.name != next(self.expected_calls, None):
                    for use_watcher in self.use_watchers:
                        use_watcher(event, last_use.ids)
                if on_operator and kind is Operator:
                    clock.now = now
                    on_operator(event)

            elif kind is TensorUse:
                now = event.t if event.t >= now else self._advance(event, now)[0]
                if not saw_use:
                    saw_use = self._begin_uses()
                use, last_use = (serial, now, self.step), event
                for tensor_id in event.ids:
                    if (used := tensors.get(tensor_id)) is not None:
                        # A view never has a use of its own.
                        if used.last_use is None and (used := used.owner or used).last_use is None:
                            used.first_use = use
                        used.last_use = use

            else:
                t = event.t
                if t == NO_TIME:
                    clock.events -= 1
                else:
                    now = t if t >= now else self._advance(event, now)[0]
                    if kind in _DETAIL_KINDS and event.detail:
                        clock.events -= 1
                clock.now = now
                if kind in dispatch:
                    dispatch[kind](event)
        clock.now, self._latest_use = now, last_use

    def _announced(self, events: Sequence[Any], dispatch: Dispatch) -> Iterator[Any]:
        """Dispatches each event that `apply` takes, when it comes back for the next."""
        callbacks = {kind: dispatch[kind] for kind in _BOOKED_KINDS if kind in dispatch}
        on_produce, clock = dispatch.get(TensorProduce), self.clock
        for event in events:
            yield event
            kind = type(event)
            if kind in callbacks:
                clock.now = event.t
                callbacks[kind](event)
            elif kind is PlainProduce and on_produce:
                clock.now = event.t
                on_produce(event.in_full())

    def _begin_uses(self) -> bool:
        """The levels that are kept from now on begin with the peak so far."""
        for device in self.devices.values():
            if device.peak_tensor is not None:
                device.born.append(device.peak_tensor)
                device.levels.append(device.peak_bytes)
        self.saw_use = True
        return True

    def restart_peaks(self) -> None:
        """Forgets every peak so far. An empty tensor stands for the present level."""
        self.flush()
        for listener in self.restart_listeners:
            listener()
        for device in self.devices.values():
            for account in device.accounts.values():
                account.peak_bytes = account.live_bytes
            if device.peak_tensor is not None:
                event, account = TensorProduce(self.clock.now, -1, 0), device.peak_tensor.account
                device.set_peak(Tensor(event, None, 0, None, self.serial, "", account, self.step))
        if self.saw_use:
            self._begin_uses()

    def _home(self, event: TensorProduce, node: ScopeNode) -> tuple[ScopeNode, str]:
        """The scope and the device of a tensor whose thread is in `node`."""
        if (
            (event.name and len(event.name) > MAX_NAME)
            or (event.category and len(event.category) > MAX_NAME)
            or (event.op and len(event.op) > MAX_NAME)
            or (event.dtype and len(event.dtype) > MAX_NAME)
            or len(event.device) > MAX_NAME
        ):
            cut_texts(event, self.anomalies)
        if event.scope is not None:
            node = self.scopes.named(event.scope)
            event.scope = node.path  # one string for all, and within the limit
        base = None if event.base is None else self.tensors.get(event.base)
        return node, event.device if base is None else base.device.name

    def _advance(self, event: TimedEvent, now: int) -> tuple[int, int]:
        """The event's time, which never runs backwards, and the end of its slice."""
        if event.t < now:
            self.anomalies.note("Times that ran backwards were raised to the latest one.")
            event.t = now
        if event.t >= self._slice_end:
            self._slice_end = self.begin_slice(event.t)
        return event.t, self._slice_end

    def _release_older(self, tensor_id: int, now: int) -> None:
        self.anomalies.repaired(
            "duplicate_produce", "a live id was produced again; the older tensor was released"
        )
        self.apply([TensorRelease(now, tensor_id)], {})
        self.clock.events -= 1

    def _await_completion(self, tensor: Tensor) -> None:
        if len(self.pending) >= MAX_PENDING:
            self.pending = dict(list(self.pending.items())[MAX_PENDING // 2 :])
            self.anomalies.note("Many pending releases never completed, and count as reusable.")
        self.pending[tensor.event.id] = tensor

    def _redeclare(self, tensor: Tensor, declaration: TensorDeclare) -> None:
        """Takes a name or a category that became known only after the tensor's birth."""
        if declaration.category is None:
            declaration = replace(declaration, category=tensor.category)
        elif tensor.event.category is not None:
            tensor.event = replace(tensor.event, category=None)
        tensor.declaration = declaration
        old, new = tensor.category_code, self._category_code(tensor.category)
        if tensor.counted and new != old:
            tensor.category_code = new
            tensor.device.count_category(old, -tensor.size)
            tensor.device.count_category(new, tensor.size)

    def _open_account(self, node: ScopeNode, device: str) -> ScopeAccount:
        account = node.accounts[device] = self.device(device).account(fold_counters(node.path))
        return account

    def _category_code(self, category: str | None) -> int:
        if category not in self.categories and len(self.categories) >= MAX_CATEGORIES:
            category = OTHER
        return self.categories.setdefault(category, len(self.categories))

    def owners(self, after_serial: int = 0) -> Iterator[Tensor]:
        """The tensors that hold memory now and were born after that serial.

        The newest come first, but those that only a view keeps come last, in no set order.
        """
        if self.tensors:  # `popitem` drops the empty slots at the end, which we would walk again
            self.tensors.setdefault(*self.tensors.popitem())
        young = takewhile(lambda t: t.serial > after_serial, reversed(self.tensors.values()))
        yield from filter(attrgetter("counted"), young)
        yield from (each for each in self._sharing.orphans.values() if each.serial > after_serial)

    def settle(self) -> None:
        """Hands the tensors that have survived since the last call to `survivor_listeners`."""
        survivors = list(self.owners(self._settled_serial))
        if self._sharing.orphans:
            survivors.sort(key=attrgetter("serial"))
        else:
            survivors.reverse()
        self._settled_serial = self.serial
        if survivors:
            for listener in self.survivor_listeners:
                listener.survived(survivors)

    def flush(self) -> None:
        """Hands each device's finished lifetimes to `batch_listeners`."""
        for device in self.devices.values():
            if device.finished or device.unplaced or device.born:
                for listener in self.batch_listeners:
                    listener(device)
                device.begin_batch()

    def report(self, snapshot: Snapshot) -> None:
        snapshot.events = self.clock.events
        snapshot.origin = self.clock.origin
        if self.clock.started:
            snapshot.start, snapshot.t = self.clock.start, self.clock.now
        snapshot.devices = {
            name: Device(live_bytes=state.live_bytes, capacity=state.capacity, model=state.model)
            for name, state in self.devices.items()
        }
