"""Memory that the input does not show, so that "No findings" is not taken for more than it is."""

from streamprof.base.units import format_size
from streamprof.findings.diagnosis import Rule
from streamprof.snapshot import Snapshot
from streamprof.snapshot.findings import Check


class Coverage(Rule):
    kinds = ("coverage",)

    def report(self, snapshot: Snapshot) -> None:
        for name, device in snapshot.devices.items():
            topic = f"The peak on {name}"
            if device.coverage == "none":
                gap = "it ran work, but its memory was not recorded."
                snapshot.checks.append(Check("coverage", topic, "none", gap))
            elif device.coverage and device.peak.count:
                gap = "the input shows one moment, which need not be the highest."
                snapshot.checks.append(Check("coverage", topic, "none", gap))
            elif device.unseen_peak:
                gap = (
                    f"the allocator counted {format_size(device.unseen_peak)}, and the recording "
                    f"saw {format_size(device.peak.bytes)}. A CUDA memory snapshot shows the rest."
                )
                snapshot.checks.append(Check("coverage", topic, "partial", gap))


def is_one_sample(snapshot: Snapshot) -> bool:
    """A short run without steps may end within its first sample, and so miss no tensor."""
    if len(snapshot.samples) != 1:
        return False
    (only,) = snapshot.samples
    return only.end is None or 20 * (snapshot.t - only.end) <= only.end - only.start
