"""The peak, who held it, and each scope's own peak."""

import heapq
from operator import attrgetter

from streamprof.handlers.attribution import attribute
from streamprof.handlers.wrapper_line import split_largest_line
from streamprof.ledger.handler import Handler, Settings
from streamprof.ledger.index import LiveIndex
from streamprof.ledger.live import LiveState
from streamprof.snapshot import Snapshot
from streamprof.snapshot.holdings import Peak, ScopePeak

SCOPES_SHOWN = 1000


class PeakHandler(Handler):
    def __init__(self, live: LiveState, index: LiveIndex, settings: Settings) -> None:
        self._live = live
        self._index = index
        self._top = settings.top

    def report(self, snapshot: Snapshot) -> None:
        for name, device in self._live.devices.items():
            result = snapshot.devices[name]
            last = device.peak_tensor
            if last is None:
                result.peak = Peak(t=snapshot.start)
                continue
            peak = Peak(t=last.event.t, scope=last.scope, step=last.step)
            tensors = self._index.at_peak(device)
            result.peak = attribute(peak, tensors, self._live.stacks, self._top)
            peak.within_line = split_largest_line(peak, tensors, self._live.stacks)
            accounts = device.accounts.values()
            result.scopes = [
                ScopePeak(account.scope, account.peak_bytes, account.live_bytes)
                for account in heapq.nlargest(SCOPES_SHOWN, accounts, key=attrgetter("peak_bytes"))
            ]
            if len(accounts) > SCOPES_SHOWN:
                snapshot.notes.append(
                    f"Own peaks are listed for the {SCOPES_SHOWN:,} largest scopes on {name}."
                )
