"""Every chunk, kept on disk until the picture's axes are known."""

from collections import defaultdict
from collections.abc import Iterator
from typing import IO

import msgspec

from streamprof.base.units import parse_time
from streamprof.handlers.chunks import ChunkFeed, Placed
from streamprof.ledger.handler import Handler
from streamprof.ledger.live import LiveState
from streamprof.ledger.session import SessionHandler
from streamprof.ledger.tensor import DeviceState
from streamprof.snapshot import Snapshot
from streamprof.snapshot.history import Chunk

_MAX_SPANS = 20_000

Span = tuple[bool, int, int]  # packed, low, high


def _coalesced(spans: set[Span], slack: int) -> set[Span]:
    merged: list[Span] = []
    for packed, low, high in sorted(spans):
        if merged and merged[-1][0] == packed and low <= merged[-1][2] + slack:
            merged[-1] = (packed, merged[-1][1], max(merged[-1][2], high))
        else:
            merged.append((packed, low, high))
    return set(merged)


class AllChunks(Handler):
    """Those that were live at the typed time `since` or later. It serves one snapshot."""

    def __init__(
        self,
        live: LiveState,
        feed: ChunkFeed,
        session: SessionHandler,
        spool: IO[bytes],
        since: str | None,
    ) -> None:
        self._live = live
        self._feed = feed
        self._session = session
        self._spool = spool
        self._since = since
        self._encoder = msgspec.json.Encoder()
        self.spans: dict[str, set[Span]] = defaultdict(set)  # the addresses in use, by device
        feed.listeners.append(self._keep)

    @property
    def first(self) -> int:
        """When the window opens."""
        clock = self._live.clock
        if self._since is None:
            return clock.start
        return max(clock.origin + parse_time(self._since, self._session.header.clock), clock.start)

    def _keep(self, device: DeviceState, placed: Placed) -> None:
        first, chunks = self.first, map(placed.chunk, range(len(placed.tensors)))
        kept = [chunk for chunk in chunks if chunk.size and chunk.end >= first]
        self._spool.write(self._encoder.encode((device.name, kept)) + b"\n")
        spans = self.spans[device.name]
        spans.update((chunk.packed, chunk.addr, chunk.addr + chunk.size) for chunk in kept)
        if len(spans) > _MAX_SPANS:
            slack = 0
            while len(spans := _coalesced(spans, slack)) > _MAX_SPANS // 2:
                slack = 4 * slack + 512
            self.spans[device.name] = spans

    def report(self, snapshot: Snapshot) -> None:
        for device in self._live.devices.values():
            for packed in (False, True):
                for placed in self._feed.still_live(device, packed):
                    self._keep(device, placed)

    def of(self, device: str) -> Iterator[Chunk]:
        """A device's chunks, in the order in which they ended."""
        decoder = msgspec.json.Decoder(tuple[str, list[Chunk]])
        prefix = b"[" + self._encoder.encode(device) + b","
        self._spool.seek(0)
        for line in self._spool:
            if line.startswith(prefix):
                yield from decoder.decode(line)[1]
