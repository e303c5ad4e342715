"""A few named numbers for each step, handed on as the step ends and never kept."""

from collections.abc import Callable, Sequence

from streamprof.events import Step
from streamprof.events.devices import main_device
from streamprof.handlers.allocator import AllocatorHandler
from streamprof.handlers.steps import StepsHandler
from streamprof.ledger.collector import Collector
from streamprof.ledger.handler import Handler
from streamprof.ledger.tensor import DeviceState
from streamprof.readers.tensorboard import PREFIX
from streamprof.snapshot.history import StepRow

MIB = 2**20

Sink = Callable[[int, int, dict[str, float]], None]  # step, the time of its end, scalars by tag


class StepScalars(Handler):
    """The plain tags follow the main device. Where there are several, each has its own too."""

    def __init__(self, collector: Collector, sink: Sink) -> None:
        self._live = collector.live
        self._steps = collector.need(StepsHandler)
        self._allocator = collector.need(AllocatorHandler)
        self._sink = sink
        self._finished: list[tuple[DeviceState, StepRow]] = []
        self._steps.listeners.append(lambda device, row: self._finished.append((device, row)))

    def on_step(self, event: Step) -> None:
        self._hand_on(self._finished, event.t)
        self._finished = []

    def finish(self) -> None:
        """The last step ends with the input. An input without steps is one step, number 0."""
        live = self._live
        whole = [
            (device, StepRow(0, 0, live.clock.start, max(device.peak_bytes, 0), device.live_bytes))
            for device in live.devices.values()
        ]
        self._hand_on(self._steps.current_rows() or whole, live.clock.now)

    def _hand_on(self, rows: Sequence[tuple[DeviceState, StepRow]], t: int) -> None:
        figures = {device.name: self._figures(device, row) for device, row in rows}
        main = main_device({device.name: device.peak_bytes for device, _ in rows})
        if main is None:
            return
        scalars = {f"{PREFIX}{what}": size / MIB for what, size in figures[main].items()}
        if len(figures) > 1:
            for name, sizes in figures.items():
                scalars |= {f"{PREFIX}{name}/{what}": size / MIB for what, size in sizes.items()}
        self._sink(rows[0][1].step, t, scalars)

    def _figures(self, device: DeviceState, row: StepRow) -> dict[str, int]:
        # HParams shows a metric's last value, so the run's peak needs a tag of its own.
        sizes = {
            "peak_mib": max(device.peak_bytes, 0),
            "step_peak_mib": row.peak_bytes,
            "live_mib": row.end_bytes,
        }
        reserved = self._allocator.reserved_bytes(device.name)
        return sizes if reserved is None else sizes | {"reserved_mib": reserved}
