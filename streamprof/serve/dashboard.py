"""Serves the newest result of `tail`: the page, the JSON and the gauges, all from memory.

The tail only ever swaps one reference. Rendering and sending happen on the server's threads.
"""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from streamprof.compare.job import Ranks
from streamprof.render.data import metrics
from streamprof.render.report.job import job_data
from streamprof.render.report.limits import Data
from streamprof.render.report.model import Report, page_data
from streamprof.serve.site import Reply, Site, json_reply, listening
from streamprof.snapshot import Snapshot

_FAREWELL_SECONDS = 1.5  # for open pages to fetch the final state


class _Edition:
    """One result, rendered only if somebody asks."""

    def __init__(self, result: Snapshot | Ranks, reopen: Sequence[str], following: bool) -> None:
        self.result = result
        self._reopen = reopen
        self._server = {"edition": os.urandom(6).hex(), "following": following, "rank": None}

    @cached_property
    def page(self) -> Data:
        result, server = self.result, self._server
        if isinstance(result, Snapshot):
            return {"report": page_data(Report(result, reopen=self._reopen)), "server": server}
        return {
            "job": job_data(result, self._reopen[0], bool(server["following"])),
            "server": server,
        }


class Dashboard(Site):
    def __init__(self, reopen: Sequence[str]) -> None:
        super().__init__()
        self._reopen = reopen
        self._edition = _Edition(Snapshot(name=reopen[0]), reopen, following=True)
        self.last_poll = -_FAREWELL_SECONDS
        self.routes["/snapshot.json"] = lambda _: json_reply(self._edition.result)
        self.routes["/metrics"] = lambda _: Reply(
            metrics.metrics_text(self._edition.result), metrics.CONTENT_TYPE
        )

    def publish(self, result: Snapshot | Ranks, *, final: bool = False) -> None:
        self._edition = _Edition(result, self._reopen, following=not final)

    def page(self, rank: str | None) -> Data:
        self.last_poll = time.monotonic()
        return self._edition.page


@contextmanager
def serving(
    reopen: Sequence[str], host: str, port: int, other_names: Sequence[str] = ()
) -> Iterator[Dashboard]:
    dashboard = Dashboard(reopen)
    with listening(dashboard, host, port, other_names):
        yield dashboard
        if time.monotonic() - dashboard.last_poll < _FAREWELL_SECONDS:
            time.sleep(_FAREWELL_SECONDS)
