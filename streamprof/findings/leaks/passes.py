"""In which phase a tensor was made, and how many passes had run by then."""

from bisect import bisect_left
from typing import NamedTuple

from streamprof.events import Phase
from streamprof.ledger.handler import Handler
from streamprof.ledger.live import LiveState

MODEL_PHASES = ("forward", "evaluation")
_FEWEST_KEPT = 4096


class Stretch(NamedTuple):
    """The time from one change of phase to the next."""

    phase: str = ""
    passes: int = 0  # how often the program had begun to run a model, this time included
    backwards: int = 0


class PassLog(Handler):
    """Keeps only the stretches that bear on a tensor that is live, or was at the peak."""

    def __init__(self, live: LiveState) -> None:
        self._live = live
        self._starts = [0]  # each stretch begins after that serial
        self._stretches = [Stretch()]
        self._limit = _FEWEST_KEPT

    @property
    def now(self) -> Stretch:
        return self._stretches[-1]

    def at(self, serial: int) -> Stretch:
        return self._stretches[self._position(serial)]

    def _position(self, serial: int) -> int:
        return max(bisect_left(self._starts, serial) - 1, 0)

    def on_phase(self, event: Phase) -> None:
        before, phase = self._stretches[-1], event.phase
        if phase == before.phase:
            return
        passes = before.passes + (phase in MODEL_PHASES)
        self._stretches.append(
            Stretch(phase[:32], passes, before.backwards + (phase == "backward"))
        )
        self._starts.append(self._live.serial)
        if len(self._starts) > self._limit:
            self._thin_out()

    def _thin_out(self) -> None:
        serials = [tensor.serial for tensor in self._live.owners()]
        for device in self._live.devices.values():
            serials += (tensor.serial for tensor in device.freed_since_peak)
            ends = {tensor.freed_after or 0 for tensor in device.freed_since_peak}
            serials += (*ends, *(end + 1 for end in ends))
        last = len(self._starts) - 1
        kept = sorted({0, *map(self._position, serials), self._position(self._live.serial), last})
        self._starts = [self._starts[position] for position in kept]
        self._stretches = [self._stretches[position] for position in kept]
        self._limit = len(kept) + max(_FEWEST_KEPT, len(serials))
