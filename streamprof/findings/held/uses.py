"""Follows the uses of one device's tensors, site by site."""

from collections.abc import Iterator
from typing import NamedTuple

from streamprof.findings.held.idle import Highs, WhatIf
from streamprof.ledger.live import LiveState
from streamprof.ledger.tensor import DeviceState, ScopeAccount, Tensor

MAX_SITES = 4096
_NEGLIGIBLE = 4096  # tensors this many times smaller than the peak so far are not followed
_STATE = frozenset({"parameter", "buffer", "optimizer"})


class Saving(NamedTuple):
    """What freeing one site's tensors after their last use would do; all sites' if it has none."""

    site: tuple[str, str] | None  # scope and line
    idle: list[tuple[Tensor, int]]  # at the peak, each with the time of its last use
    peak: int
    at: Tensor  # whose allocation would make that peak


class _Suspects:
    def __init__(self, what_if: WhatIf, site: tuple[str, str] | None) -> None:
        self.what_if = what_if
        self.site = site
        self.was_idle = False  # it has freed a tensor that lay unused while others were made


class _Use:
    """A live tensor's latest use."""

    __slots__ = ("first_step", "serial", "sets", "step", "t", "tensor")

    def __init__(self, tensor: Tensor, sets: tuple[_Suspects, ...], step: int | None) -> None:
        self.tensor = tensor
        self.sets = sets  # all tensors, then those of its site
        self.first_step = self.step = step
        self.serial = self.t = 0

    def is_passing(self) -> bool:
        """State, which steps use again and again, is idle only because the run is over."""
        tensor = self.tensor
        older_than_steps = tensor.step is None and self.step is not None
        return self.step == self.first_step and not older_than_steps and not _is_state(tensor)


def _is_state(tensor: Tensor) -> bool:
    return tensor.event.preexisting or tensor.category in _STATE


class DeviceUses:
    def __init__(self, live: LiveState, device: DeviceState, peak_tensor: Tensor) -> None:
        self._live, self._device = live, device
        self._peak_tensor = peak_tensor
        self._highs = Highs()
        self._uses: dict[int, _Use] = {}  # by serial
        self._freed_after_peak: list[_Use] = []  # of those that were idle at the peak
        self._sites: dict[tuple[ScopeAccount, str], _Suspects] = {}
        self._all = self._suspects(None)

    def _suspects(self, site: tuple[str, str] | None) -> _Suspects:
        peak = self._device.peak_bytes
        return _Suspects(WhatIf(self._highs, self._live.serial, peak, self._peak_tensor), site)

    def allocated(self, tensor: Tensor) -> None:
        if tensor is self._device.peak_tensor:
            self._peak_tensor = tensor
            self._freed_after_peak.clear()
        self._highs.add(self._device.live_bytes, tensor)
        if len(self._highs) > 2 * MAX_SITES:
            sets = (self._all, *self._sites.values())
            self._highs.keep_only(suspects.what_if.serial for suspects in sets)

    def used(self, tensor: Tensor, t: int) -> None:
        live = self._live
        use = self._uses.get(tensor.serial)
        if use is None:
            if tensor.size * _NEGLIGIBLE <= self._device.peak_bytes or _is_state(tensor):
                return
            use = self._uses[tensor.serial] = _Use(tensor, self._sets_of(tensor), live.step)
        if use.serial != live.serial:
            use.serial = live.serial
            for suspects in use.sets:
                suspects.what_if.used(tensor, use.serial)
        use.t, use.step = t, live.step

    def _sets_of(self, tensor: Tensor) -> tuple[_Suspects, ...]:
        key = tensor.account, self._live.stacks.line(tensor.event.stack)
        if key not in self._sites and len(self._sites) < MAX_SITES:
            self._sites[key] = self._suspects((tensor.account.scope, key[1]))
        return (self._all, self._sites[key]) if key in self._sites else (self._all,)

    def freed(self, tensor: Tensor) -> None:
        use = self._uses.pop(tensor.serial, None)
        if use is None:
            return
        serial = self._live.serial
        idle = use.serial < serial and use.is_passing()
        for suspects in use.sets:
            suspects.what_if.freed(tensor, serial, could_have_gone=idle)
            suspects.was_idle |= idle
        if idle and use.serial < self._device.peak_serial:
            self._freed_after_peak.append(use)

    def interrupted(self) -> None:
        """A request has failed, so what is live may have had further uses ahead of it."""
        for use in self._uses.values():
            for suspects in use.sets:
                suspects.what_if.freed(use.tensor, self._live.serial, could_have_gone=False)
        self._uses.clear()

    def savings(self, *, run_is_over: bool) -> Iterator[Saving]:
        """One for each set that had idle tensors at the peak."""

        def could_go(tensor: Tensor) -> bool:
            use = self._uses[tensor.serial]
            return use.is_passing() and (run_is_over or use.sets[-1].was_idle)

        idle = list(self._freed_after_peak)
        if run_is_over:
            before = self._device.peak_serial
            idle += (use for use in self._uses.values() if use.serial < before and use.is_passing())
        by_set: dict[_Suspects, list[tuple[Tensor, int]]] = {}
        for use in idle:
            # An optimizer is done with one gradient before the next, and that is no fault.
            if use.tensor.category != "gradient" or use.step != self._peak_tensor.step:
                for suspects in use.sets:
                    by_set.setdefault(suspects, []).append((use.tensor, use.t))
        for suspects, tensors in by_set.items():
            peak, at = suspects.what_if.peak(could_go)
            without_them = self._device.peak_bytes - sum(tensor.size for tensor, _ in tensors)
            if peak <= without_them:
                peak, at = without_them, self._peak_tensor
            yield Saving(suspects.site, tensors, peak, at)
