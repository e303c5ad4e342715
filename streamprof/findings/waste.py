"""Bytes that hold no data: padding within tensors, and gaps between them."""

import heapq

from streamprof.base.units import format_size
from streamprof.events.devices import is_accelerator
from streamprof.findings.words import about_tensor
from streamprof.ledger.handler import Handler, Settings
from streamprof.ledger.index import LiveIndex
from streamprof.ledger.live import LiveState
from streamprof.ledger.tensor import Tensor
from streamprof.snapshot import Device, Snapshot
from streamprof.snapshot.findings import Finding

LEAST_PADDING = 256 * 2**10
LEAST_PADDING_SHARE = 0.10  # of the peak
LEAST_GAP = 256 * 2**20
LEAST_GAP_SHARE = 0.25  # of the most reserved bytes
_SHOWN = 3


class WasteHandler(Handler):
    def __init__(self, live: LiveState, index: LiveIndex, settings: Settings) -> None:
        self._live = live
        self._index = index
        self._capacity = settings.capacity

    def report(self, snapshot: Snapshot) -> None:
        for name, device in snapshot.devices.items():
            if device.peak.padding_bytes >= max(
                LEAST_PADDING, LEAST_PADDING_SHARE * device.peak.bytes
            ):
                snapshot.findings.append(self._padding(name, device))
            if not device.oom_count and self._is_fragmented(snapshot, device):
                snapshot.findings.append(_fragmentation(snapshot, name, device))
        devices = snapshot.devices
        on_gpu = any(map(is_accelerator, devices))
        if on_gpu and snapshot.clock != "point" and not any(d.reserved for d in devices.values()):
            snapshot.unchecked.append(
                "Fragmentation: the input does not say what the allocator reserved. Record a CUDA "
                "memory snapshot, or write `segment_alloc` or `reserved` events."
            )

    def _padding(self, name: str, device: Device) -> Finding:
        padding, tensors = device.peak.padding_bytes, self._index.at_peak(self._live.devices[name])
        worst = [t for t in heapq.nlargest(_SHOWN, tensors, key=_padding_of) if _padding_of(t)]
        return Finding(
            "padding",
            name,
            padding,
            f"{format_size(padding)} ({padding / device.peak.bytes:.0%}) of the peak on {name} is "
            "padding",
            [
                f"{about_tensor(tensor)} holds only {format_size(tensor.unpadded or 0)} of data."
                for tensor in worst
            ],
            "Reshape or transpose these tensors so that their last dimensions fill the device's "
            "tiles, which on a TPU are multiples of 8 by 128.",
            scope=worst[0].account.scope,
            line=self._live.stacks.line(worst[0].event.stack) or None,
        )

    def _is_fragmented(self, snapshot: Snapshot, device: Device) -> bool:
        """Whether the allocator grew with much of its cache unused, on a device that is filling."""
        reserved, capacity = device.reserved, self._capacity or device.capacity
        # What was reserved before the recording may have served a higher peak.
        if reserved is None or reserved.peak_t <= snapshot.start:
            return False
        if capacity is not None and 2 * reserved.peak_bytes < capacity:
            return False
        gap = reserved.peak_bytes - device.peak.bytes
        return gap >= max(LEAST_GAP, LEAST_GAP_SHARE * reserved.peak_bytes)


def _padding_of(tensor: Tensor) -> int:
    unpadded = tensor.unpadded
    return 0 if unpadded is None else max(tensor.size - unpadded, 0)


def _fragmentation(snapshot: Snapshot, name: str, device: Device) -> Finding:
    assert device.reserved is not None
    reserved, gap = device.reserved, device.reserved.peak_bytes - device.peak.bytes
    expandable = any(pool.expandable for pool in reserved.pools)
    return Finding(
        "fragmentation",
        name,
        gap,
        f"The allocator on {name} reserved {format_size(gap)} more than was ever live",
        [
            f"Reserved memory grew to {format_size(reserved.peak_bytes)} at "
            f"{snapshot.moment(reserved.peak_t)}, though live bytes never passed "
            f"{format_size(device.peak.bytes)}: the cached blocks did not fit the requests.",
            "The allocator gives wholly free segments back before it fails, so a part of this is "
            "only cache.",
        ],
        "Allocate on fewer streams, or in fewer different sizes."
        if expandable
        else "Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True; streamprof simulate predicts "
        "its effect.",
    )
