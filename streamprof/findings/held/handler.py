"""Tensors that are live at the peak, but past their last use."""

from streamprof.base.units import format_size, plural
from streamprof.findings.held.uses import Saving, UseBooks
from streamprof.findings.words import about_tensor, callers, site_name, when
from streamprof.ledger.handler import Handler
from streamprof.ledger.live import LiveState
from streamprof.ledger.stacks import StackTable
from streamprof.ledger.tensor import DeviceState
from streamprof.snapshot import Snapshot
from streamprof.snapshot.findings import Finding

SITES_SHOWN = 3
LEAST_SAVING = 0.04  # of the peak
LEAST_JOINT_SAVING = 0.15

_DELETE = (
    "Drop the last reference right after the last use: del the variable, or pass the result on "
    "without naming it."
)
_CLEAR_GRADIENTS = (
    "Call optimizer.zero_grad() right after optimizer.step(), so that the next forward pass runs "
    "without the old gradients."
)
_JOINTLY = (
    "If no backward pass follows, run this code under torch.no_grad(), so that autograd saves "
    "nothing; otherwise del the largest of them after their last use."
)


class HeldHandler(Handler):
    def __init__(self, live: LiveState, uses: UseBooks) -> None:
        self._live = live
        self._uses = uses

    def report(self, snapshot: Snapshot) -> None:
        if not self._live.saw_use and snapshot.clock != "point":
            snapshot.unchecked.append(
                "Held too long: the input does not say when tensors are used. Record with "
                "streamprof run, or write `use` events."
            )
        over = snapshot.session is not None and snapshot.session.status == "success"
        for device, uses in self._uses.devices.items():
            leaks = [f for f in snapshot.findings if f.kind == "leak" and f.device == device.name]
            savings = [s for s in uses.savings(run_is_over=over) if not _is_leaked(s, leaks)]
            for saving in _worth_showing(savings, device.peak_bytes):
                snapshot.findings.append(_finding(snapshot, device, saving, self._live.stacks))


def _is_leaked(saving: Saving, leaks: list[Finding]) -> bool:
    """A leak's tensors lie idle too, and one finding is enough for them."""
    if not leaks:
        return False
    if saving.site is None or any(saving.site == (f.scope, f.line or "") for f in leaks):
        return True
    return len({tensor.step for tensor, _ in saving.idle}) > 2


def _worth_showing(savings: list[Saving], peak: int) -> list[Saving]:
    """The best sites, and all of them together if that does much better."""
    sites = [s for s in savings if s.site and peak - s.peak >= LEAST_SAVING * peak]
    sites = sorted(sites, key=lambda saving: saving.peak)[:SITES_SHOWN]
    explained = peak - sites[0].peak if sites else 0
    least = explained + LEAST_JOINT_SAVING * peak
    return sites + [s for s in savings if s.site is None and peak - s.peak >= least]


def _finding(
    snapshot: Snapshot, device: DeviceState, saving: Saving, stacks: StackTable
) -> Finding:
    peak, saved = device.peak_bytes, device.peak_bytes - saving.peak
    idle = sum(tensor.size for tensor, _ in saving.idle)
    gradients = sum(tensor.size for tensor, _ in saving.idle if tensor.category == "gradient")
    largest, last_use = max(saving.idle, key=lambda pair: pair[0].size)
    scope, line = saving.site or (None, None)
    source = f"from {site_name(*saving.site)}" if saving.site else "from several sites"
    which = about_tensor(largest)
    if len(saving.idle) > 1:
        which = f"The largest of {plural(len(saving.idle), 'tensor')}, {which},"
    evidence = [
        f"{which} was last used at {snapshot.moment(last_use)}, and was still live at the peak, "
        f"at {snapshot.moment(snapshot.devices[device.name].peak.t)}.",
        *callers(stacks, largest),
        f"Freed after the last use, {format_size(idle)} would be gone by then, and the peak would "
        f"fall from {format_size(peak)} to {format_size(saving.peak)}.",
    ]
    if saved < idle:
        at = saving.at
        evidence.append(
            f"The saving is less than their size, since another moment becomes the peak: "
            f"{when(snapshot, at.event.t, at.step, at.scope)}."
        )
    return Finding(
        "held_too_long",
        device.name,
        saved,
        f"{format_size(saved)} ({saved / peak:.0%}) of the peak on {device.name} is held past its "
        f"last use, {source}",
        evidence,
        _CLEAR_GRADIENTS if 2 * gradients > idle else _DELETE if saving.site else _JOINTLY,
        scope=scope,
        line=line or None,
        peak_after=saving.peak,
    )
