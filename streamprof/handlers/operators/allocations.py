"""Credits each allocation to the call that made it.

A produce names its operator, but a call is reported only when it has finished. So the tensors
gather in a claim, and the next call of that name on that thread takes the claim.
"""

from collections import Counter
from itertools import chain

from streamprof.events import Operator
from streamprof.handlers.index import LiveIndex
from streamprof.handlers.live import LiveState
from streamprof.handlers.operators.tally import Tally
from streamprof.handlers.tensor import DeviceState, Tensor

MAX_OPEN_CLAIMS = 2**16
_SWEEP_FROM = 4096


class Claim:
    __slots__ = ("allocated", "tallies")

    def __init__(self) -> None:
        self.allocated = 0
        self.tallies: list[Tally] = []  # the rows that its call went into


class Allocations:
    def __init__(self, live: LiveState, index: LiveIndex) -> None:
        self._live = live
        self._index = index
        self._open: dict[tuple[int, str], Claim] = {}
        self._claims: dict[int, Claim] = {}  # by the tensor's serial
        self._sweep_at = _SWEEP_FROM
        self.seen = False  # whether any tensor has named its operator
        live.watchers.append(self)

    def allocated(self, tensor: Tensor) -> None:
        event = tensor.event
        if event.op is None:
            return
        self.seen = True
        claim = self._open.get((event.tid, event.op))
        if claim is None:
            if len(self._open) >= MAX_OPEN_CLAIMS:  # their calls are never reported
                self._open.clear()
            claim = self._open[event.tid, event.op] = Claim()
        claim.allocated += tensor.size
        if len(self._claims) >= self._sweep_at:
            self._sweep()
        self._claims[tensor.serial] = claim

    def freed(self, tensor: Tensor) -> None:
        if tensor.serial > tensor.device.peak_serial:
            self._claims.pop(tensor.serial, None)

    def take(self, call: Operator) -> Claim | None:
        return self._open.pop((call.tid, call.name), None)

    def _sweep(self) -> None:
        """Forgets the freed tensors that were part of an earlier, lower peak."""
        live, claims = self._live, self._claims
        kept = chain(live.owners(), *(device.freed_since_peak for device in live.devices.values()))
        serials = [tensor.serial for tensor in kept]
        self._claims = {serial: claims[serial] for serial in serials if serial in claims}
        self._sweep_at = max(2 * len(serials), _SWEEP_FROM)

    def possible_holders(self) -> set[Tally]:
        """The rows that may turn out to hold memory at the peak."""
        return {tally for claim in self._claims.values() for tally in claim.tallies}

    def fullest_device(self) -> DeviceState | None:
        devices = self._live.devices.values() if self.seen else ()
        return max(devices, key=lambda device: device.peak_bytes, default=None)

    def held_at_peak(self, device: DeviceState) -> Counter[Tally]:
        held: Counter[Tally] = Counter()
        for tensor in self._index.at_peak(device):
            if claim := self._claims.get(tensor.serial):
                for tally in claim.tallies:
                    held[tally] += tensor.size
        return held
