"""Live bytes over time, by category.

The live state keeps each device's lowest and highest level within a slice of time. Slices end
where the curve's buckets do, so there is work here for each bucket, not for each event.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from streamprof.handlers.curve import BUCKETS, Curve, int_array, shift_to_fit
from streamprof.ledger.handler import Handler
from streamprof.ledger.live import LiveState
from streamprof.ledger.tensor import DeviceState
from streamprof.snapshot import Snapshot

_POINTS_AT_ONCE = 3000

_Point = tuple[int, int, tuple[int, ...]]  # time, level, and the bytes of each category


class TimelineHandler(Handler):
    """Set `start` before the first event, to spend the buckets on the time from then on."""

    def __init__(self, live: LiveState) -> None:
        self._live = live
        self.start: Callable[[], int] = lambda: live.clock.start
        self._slice_start = 0
        self._points: dict[DeviceState, list[_Point]] = defaultdict(list)
        self._curves: dict[DeviceState, Curve] = {}
        live.begin_slice = self._begin_slice

    def _begin_slice(self, now: int) -> int:
        self._close_slice()
        self._slice_start, start = now, self.start()
        if now < start:
            return start
        shift = shift_to_fit(now - start, self._live.resolution.along(BUCKETS))
        return start + (((now - start >> shift) + 1) << shift)

    def _close_slice(self) -> None:
        t, most = self._slice_start, self._live.resolution.entries(_POINTS_AT_ONCE)
        for device in self._live.devices.values():
            if device.slice_high > device.slice_low or device.by_category:
                parts, level = tuple(device.by_category), device.live_bytes
                points = self._points[device]
                points += (
                    (t, device.slice_high, device.by_category_at_high),
                    (t, device.slice_low, ()),
                    (t, level, parts),
                )
                device.slice_high = device.slice_low = level
                device.by_category_at_high = parts
                if len(points) >= most:
                    self._fold(device)

    def _fold(self, device: DeviceState) -> Curve:
        if device not in self._curves:
            self._curves[device] = Curve(self.start(), self._live.resolution)
        if points := self._points.pop(device, None):
            times, totals, parts = zip(*points, strict=True)
            levels = np.zeros((len(points), len(self._live.categories)), np.int64)
            for row, own in enumerate(parts):
                if own:
                    levels[row, : len(own)] = own
            levels[:, 0] = int_array(totals) - levels.sum(axis=1)
            self._curves[device].add(int_array(times), levels)
        return self._curves[device]

    def report(self, snapshot: Snapshot) -> None:
        if self._live.clock.started:
            self._close_slice()
            names = [category or "" for category in self._live.categories]
            for name, device in self._live.devices.items():
                snapshot.devices[name].timeline = self._fold(device).timeline(snapshot.t, names)
