"""Each step's peak, and the bytes left at its end."""

from collections import defaultdict
from collections.abc import Callable

from streamprof.events import Step
from streamprof.ledger.handler import Handler
from streamprof.ledger.live import LiveState
from streamprof.ledger.tensor import DeviceState
from streamprof.snapshot import Snapshot
from streamprof.snapshot.history import StepRow

MAX_ROWS = 4096


def _merged(first: StepRow, second: StepRow) -> StepRow:
    peak = max(first.peak_bytes, second.peak_bytes)
    return StepRow(first.step, second.last_step, first.t, peak, second.end_bytes)


class _Rows:
    """Rows of equally many steps, merged pairwise when there are too many."""

    def __init__(self) -> None:
        self.rows: list[StepRow] = []
        self._steps_per_row = 1
        self._steps = 0

    def add(self, row: StepRow, most: int) -> None:
        if self._steps % self._steps_per_row:
            self.rows[-1] = _merged(self.rows[-1], row)
        else:
            while len(self.rows) >= most and len(self.rows) % 2 == 0:
                self.rows = list(map(_merged, self.rows[::2], self.rows[1::2]))
                self._steps_per_row *= 2
            self.rows.append(row)
        self._steps += 1


class StepsHandler(Handler):
    def __init__(self, live: LiveState) -> None:
        self._live = live
        self._current: Step | None = None
        self._rows: dict[DeviceState, _Rows] = defaultdict(_Rows)
        self.listeners: list[Callable[[DeviceState, StepRow], None]] = []  # of finished steps

    def current_rows(self) -> list[tuple[DeviceState, StepRow]]:
        """The step that is under way, on each device."""
        if self._current is None:
            return []
        step, t = self._current.step, self._current.t
        return [
            (device, StepRow(step, step, t, max(device.high_water, 0), device.live_bytes))
            for device in self._live.devices.values()
        ]

    def on_step(self, event: Step) -> None:
        for device, row in self.current_rows():
            self._rows[device].add(row, self._live.resolution.entries(MAX_ROWS))
            for listener in self.listeners:
                listener(device, row)
        for device in self._live.devices.values():
            # Before a device's first tensor, even an empty one must be able to set the peak.
            device.high_water = min(device.live_bytes, device.peak_bytes)
        self._current = event

    def report(self, snapshot: Snapshot) -> None:
        for device, row in self.current_rows():
            snapshot.devices[device.name].steps = [*self._rows[device].rows, row]
