"""Live bytes over time, by category."""

import numpy as np

from streamprof.handlers.base import Handler
from streamprof.handlers.curve import Curve, Ints, int_array
from streamprof.handlers.live import LiveState
from streamprof.handlers.tensor import DeviceState
from streamprof.snapshot import Snapshot


class TimelineHandler(Handler):
    """With `since`, the buckets are spent on the time from then on, counted from the origin."""

    def __init__(self, live: LiveState, since: int | None = None) -> None:
        self._live = live
        self._since = since
        self._curves: dict[DeviceState, Curve] = {}
        self._levels: dict[DeviceState, Ints] = {}  # by category code
        live.batch_listeners.append(self._take_batch)

    def _curve(self, device: DeviceState) -> Curve:
        clock = self._live.clock
        if device not in self._curves:
            start = clock.start if self._since is None else clock.origin + self._since
            self._curves[device] = Curve(start)
        return self._curves[device]

    def _take_batch(self, device: DeviceState) -> None:
        if not device.changes:
            return
        times, changes, codes = int_array(device.changes).reshape(-1, 3).T
        levels = np.zeros((len(times), len(self._live.categories)), np.int64)
        if levels.shape[1] == 1:
            levels[:, 0] = changes
        else:
            levels[np.arange(len(times)), codes] = changes
        before = self._levels.get(device)
        if before is not None:
            levels[0, : len(before)] += before
        np.cumsum(levels, axis=0, out=levels)
        self._levels[device] = levels[-1].copy()
        if device.moves:
            times, levels = np.delete(times, device.moves), np.delete(levels, device.moves, axis=0)
        self._curve(device).add(times, levels)

    def report(self, snapshot: Snapshot) -> None:
        if self._live.clock.started:
            names = [category or "" for category in self._live.categories]
            for name, device in self._live.devices.items():
                snapshot.devices[name].timeline = self._curve(device).timeline(snapshot.t, names)
