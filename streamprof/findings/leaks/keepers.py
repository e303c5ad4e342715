"""What the recorder has found to keep tensors alive, and the sites that made those."""

from collections.abc import Iterator, Sequence

from streamprof.base.text import shorten
from streamprof.events import Keeper
from streamprof.findings.leaks.found import Leak
from streamprof.findings.sites import SiteKey, site_key
from streamprof.ledger.handler import Handler
from streamprof.ledger.live import LiveState
from streamprof.ledger.tensor import Tensor
from streamprof.snapshot.findings import Finding

MAX_KEEPERS = 256  # the latest ones
MAX_TEXT = 1000


class Kept:
    """One keeper, with the newest tensor that it held of each site."""

    def __init__(self, event: Keeper, t: int) -> None:
        self.event, self.t = event, t
        self.tensors: dict[tuple[str, SiteKey], Tensor] = {}  # by device and site

    def holds(self, leak: Leak) -> bool:
        return (leak.example.device.name, (leak.scope, leak.line)) in self.tensors or any(
            tensor is leak.example for tensor in self.tensors.values()
        )

    def explain(self, finding: Finding) -> Finding:
        event = self.event
        texts = (event.keeper, event.stored_at, event.stored_in, event.path)
        finding.keeper, finding.stored_at, finding.stored_in, finding.keeper_path = (
            text and shorten(text, MAX_TEXT) for text in texts
        )
        kind = shorten(event.kinds[0], MAX_TEXT) if event.kinds else "container"
        if (finding.cause, kind) != ("replaced", "container"):
            finding.cause = kind
        if event.view_bytes:
            finding.figures["view"] = event.view_bytes
        return finding


class Keepers(Handler):
    def __init__(self, live: LiveState) -> None:
        self._live = live
        self._kept: dict[str, Kept] = {}

    def __iter__(self) -> Iterator[Kept]:
        """Those that hold the most come first."""
        return iter(sorted(self._kept.values(), key=lambda kept: -(kept.event.bytes or 0)))

    def on_keeper(self, event: Keeper) -> None:
        live, name = self._live, shorten(event.keeper, MAX_TEXT)
        kept = Kept(event, live.clock.now)
        if earlier := self._kept.pop(name, None):
            kept.tensors = earlier.tensors
        for tensor in filter(None, map(live.tensors.get, event.ids)):
            owner = tensor.owner or tensor
            kept.tensors[owner.device.name, site_key(owner, live.stacks)] = owner
        self._kept[name] = kept
        if len(self._kept) > MAX_KEEPERS:
            del self._kept[next(iter(self._kept))]

    def share_out(self, leaks: Sequence[Leak]) -> tuple[dict[Kept, list[Leak]], list[Leak]]:
        """Each keeper's leaks, and those that have none."""
        shares, rest = {}, list(leaks)
        for kept in self:
            if held := list(filter(kept.holds, rest)):
                shares[kept] = held
                rest = [leak for leak in rest if not kept.holds(leak)]
        return shares, rest
