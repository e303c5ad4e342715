"""Follows the uses of tensors, site by site."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streamprof.events import OutOfMemory, Sample
from streamprof.events.roles import LASTING_STATE
from streamprof.findings.held.idle import MAX_SETS, Births, Idle, WhatIfs, keys
from streamprof.handlers.curve import Ints, int_array
from streamprof.ledger.handler import Handler
from streamprof.ledger.live import LiveState
from streamprof.ledger.tensor import DeviceState, ScopeAccount, Tensor
from streamprof.snapshot.findings import Moment

BIRTHS_AT_ONCE = 16384  # at least; and no fewer than are live, since those are walked each time
_ALIKE = 0.05  # a peak that has risen by more may be another one
_ALL = 0  # the set of all sites


class Saving(NamedTuple):
    """What freeing one site's tensors after their last use would do; all sites' if it has none."""

    site: tuple[str, str] | None  # scope and line
    idle: list[tuple[Tensor, int]]  # at the peak, each with the time of its last use
    peak: int
    at: Moment  # of that peak
    t: int  # of the peak as it is


class _Suspect(NamedTuple):
    """A tensor that a step needs only in passing."""

    tensor: Tensor
    site: int  # its set, which is `_ALL` if there are too many
    serial: int  # at its latest use
    t: int
    step: int | None


def _is_passing(tensor: Tensor) -> bool:
    """State, which steps use again and again, is idle only because the run is over."""
    step = tensor.first_use[2] if tensor.first_use else None
    return (
        tensor.last_use is not None
        and tensor.last_use[2] == step
        # The first batch is made before the first step begins.
        and (tensor.step is not None or step is None or tensor.category == "input")
        and not (
            tensor.category_code and (tensor.event.category or tensor.category) in LASTING_STATE
        )
        and not tensor.event.preexisting
    )


class DeviceUses:
    def __init__(self, live: LiveState, device: DeviceState) -> None:
        self._live, self._device = live, device
        self._what_ifs = WhatIfs()
        self._sites: dict[tuple[ScopeAccount, str], int] = {}
        self._by_stack: dict[tuple[ScopeAccount, int | None], int] = {}
        self._were_idle: set[int] = set()  # the sites that have freed a tensor that lay unused

        self._serial = 0  # up to which `_what_ifs` knows
        self._waiting: dict[int, _Suspect] = {}  # those that were live then, by serial
        self._born = Births()
        self._idled: list[int] = []  # site, serials of the last use and the free, and size of each

    def take_batch(self) -> None:
        device = self._device
        self._born.add(device.born, device.levels)
        for tensor, freed in device.idled:
            if (use := tensor.last_use) and self._is_followed(tensor, use[0]):
                self._idled += (self._site(tensor), use[0], freed, tensor.size)
        if len(self._born) >= max(BIRTHS_AT_ONCE, len(self._live.tensors)):
            self._catch_up()

    def _is_followed(self, tensor: Tensor, used: int) -> bool:
        """The history has no cut at an earlier use of what was thought to be state then."""
        return _is_passing(tensor) and (used >= self._serial or tensor.serial in self._waiting)

    def _site(self, tensor: Tensor) -> int:
        if site := self._by_stack.get((tensor.account, tensor.event.stack)):
            return site
        key = tensor.account, self._live.stacks.line(tensor.event.stack)
        if len(self._sites) < MAX_SETS - 1:
            self._sites.setdefault(key, len(self._sites) + 1)
        if len(self._by_stack) >= MAX_SETS:
            self._by_stack.clear()
        site = self._by_stack[tensor.account, tensor.event.stack] = self._sites.get(key, _ALL)
        return site

    def _catch_up(self) -> None:
        device, live = self._device, self._live
        self._waiting = {
            tensor.serial: _Suspect(tensor, self._site(tensor), *use)
            for tensor in live.owners()
            if (use := tensor.last_use)
            and tensor.account.device is device
            and self._is_followed(tensor, use[0])
        }
        self._serial = live.serial
        sites, used, freed, sizes = _also_in_all(self._idled, 4)
        self._were_idle.update(self._idled[::4])
        cuts = [value for each in self._waiting.values() for value in (each.site, each.serial)]
        self._what_ifs.extend(
            self._born,
            len(self._sites) + 1,
            Idle(keys(sites, used), keys(sites, freed), sizes),
            keys(*_also_in_all(cuts, 2)),
        )
        self._born, self._idled = Births(), []

    def savings(self, *, run_is_over: bool) -> Iterator[Saving]:
        """One for each set that had idle tensors at the peak."""
        device, peak_tensor = self._device, self._device.peak_tensor
        if peak_tensor is None:
            return
        idle = [
            _Suspect(tensor, self._site(tensor), *tensor.last_use)
            for tensor in device.freed_since_peak
            if tensor.last_use and _is_passing(tensor)
        ]
        self._catch_up()
        waiting = list(self._waiting.values())
        by_set: dict[int, list[tuple[Tensor, int]]] = defaultdict(list)
        for each in [*idle, *reversed(waiting)] if run_is_over else idle:
            # An optimizer is done with one gradient before the next, and that is no fault.
            is_stepping = each.tensor.category == "gradient" and each.step == peak_tensor.step
            if each.serial < device.peak_serial and not is_stepping:
                for number in dict.fromkeys((_ALL, each.site)):
                    by_set[number].append((each.tensor, each.t))
        could_go = [
            value
            for each in waiting
            if run_is_over or each.site in self._were_idle
            for value in (each.site, each.serial, each.tensor.size)
        ]
        peaks = self._what_ifs.peaks(*_also_in_all(could_go, 3))
        sites = [None, *((account.scope, line) for account, line in self._sites)]
        for number, tensors in by_set.items():
            peak, at = peaks[number]
            without_them = device.peak_bytes - sum(tensor.size for tensor, _ in tensors)
            if peak <= without_them:
                peak = without_them
                at = Moment(peak_tensor.event.t, peak_tensor.step, peak_tensor.scope)
            yield Saving(sites[number], tensors, peak, at, peak_tensor.event.t)


def _also_in_all(rows: list[int], width: int) -> Ints:
    """The columns of rows that begin with a site, and of a copy of each for the set of all."""
    table = int_array(rows).reshape(-1, width)
    both = np.concatenate((table, table[table[:, 0] != _ALL]))
    both[: len(table), 0] = _ALL
    return both.T


class UseBooks(Handler):
    def __init__(self, live: LiveState) -> None:
        self._live = live
        self.devices: dict[DeviceState, DeviceUses] = {}
        # Of a log that went light: each device's peak then, and the savings on that peak.
        self.in_full: dict[DeviceState, tuple[int, list[Saving]]] | None = None
        live.batch_listeners.append(self._take_batch)
        live.restart_listeners.append(self.devices.clear)

    def _take_batch(self, device: DeviceState) -> None:
        if device.born and device not in self.devices:
            self.devices[device] = DeviceUses(self._live, device)
        if device in self.devices:
            self.devices[device].take_batch()

    def on_sample(self, event: Sample) -> None:
        """No use is logged from here on, so the accounting ends."""
        if self._live.saw_use and self.in_full is None:
            self._live.flush()
            self.in_full = {
                device: (device.peak_bytes, list(uses.savings(run_is_over=False)))
                for device, uses in self.devices.items()
            }

    def savings(self, device: DeviceState, *, run_is_over: bool) -> list[Saving]:
        if self.in_full is None:
            return list(self.devices[device].savings(run_is_over=run_is_over))
        peak, savings = self.in_full.get(device, (0, []))
        # What the peak has gained since would be there without those tensors too.
        rise = device.peak_bytes - peak
        is_alike = rise <= _ALIKE * peak
        return [each._replace(peak=each.peak + rise) for each in savings if is_alike]

    def on_oom(self, event: OutOfMemory) -> None:
        """A request has failed, so what is live may have had further uses ahead of it."""
        if self._live.saw_use:
            for tensor in self._live.owners():
                tensor.last_use = None
