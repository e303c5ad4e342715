"""One device's live blocks, kept equal to the allocator's own total."""

from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import islice

from streamprof.events import Event, TensorProduce, TensorRelease
from streamprof.events.tensors import OLDER

UNTRACED = "(not in the trace)"
_SEARCHED_BLOCKS = 256


class SizeKeys:
    """Stands in for addresses where a file has none: a free takes the newest block of its size."""

    def __init__(self) -> None:
        self._live: Counter[int] = Counter()

    def key(self, change: int) -> Hashable:
        size = abs(change)
        before = self._live[size]
        after = self._live[size] = before + (1 if change > 0 else -1)
        if not after:
            del self._live[size]
        return size, max(before, after)


class OlderMemory:
    """Learns from a device's events, in time order, what was live before the first of them."""

    def __init__(self, baseline: int | None) -> None:
        self.blocks: dict[Hashable, int] = {}  # those that the trace frees, by key
        self.rest = baseline  # None without totals
        self._live: set[Hashable] = set()
        self._keys = SizeKeys()

    def see(self, change: int, addr: int) -> None:
        key = addr or self._keys.key(change)
        if change > 0:
            self._live.add(key)
        elif key in self._live:
            self._live.remove(key)
        elif key not in self.blocks and (self.rest is None or self.rest + change >= 0):
            self.blocks[key] = -change
            if self.rest is not None:
                self.rest += change


class Ledger:
    """`blocks` and `held` are open to the caller, whose loop is too hot for a call an event."""

    def __init__(self, device: str, ids: Iterator[int]) -> None:
        self.device = device
        self.blocks: dict[Hashable, TensorProduce] = {}  # by address, or what stands in for it
        self.size_keys = SizeKeys()
        self.held = 0
        self.reserved = 0
        self._ids = ids
        self._lumps: dict[str, TensorProduce] = {}  # memory that is known only as a sum

    def open(self, t: int, older: OlderMemory, out: list[Event]) -> None:
        self._resize_lump(t, OLDER, older.rest or 0, out)
        for key, size in older.blocks.items():
            self.blocks[key] = self._produce(t, OLDER, size, out)
            self.blocks[key].addr = key if isinstance(key, int) else None

    def release(self, t: int, block: TensorProduce, out: list[Event]) -> None:
        self.held -= block.size or 0
        out.append(TensorRelease(t, block.id))

    def reconcile(self, t: int, total: int, out: list[Event]) -> None:
        """Brings the live bytes to `total`, after allocations or frees that the trace lacks."""
        if self.held - total > self._lump_size(UNTRACED):
            self._release_likeliest(t, self.held - total, out)
        for name in (UNTRACED, OLDER):
            if self.held > total:
                self._resize_lump(t, name, max(self._lump_size(name) + total - self.held, 0), out)
        while self.held > total:
            self.release(t, self.blocks.popitem()[1], out)
        self._resize_lump(t, UNTRACED, self._lump_size(UNTRACED) + total - self.held, out)

    def _release_likeliest(self, t: int, size: int, out: list[Event]) -> None:
        """A wrong guess is made good when that block's own free finds nothing and comes here."""
        for key, block in islice(reversed(self.blocks.items()), _SEARCHED_BLOCKS):
            if block.size == size:
                self.release(t, self.blocks.pop(key), out)
                return

    def _lump_size(self, name: str) -> int:
        return (self._lumps[name].size or 0) if name in self._lumps else 0

    def _resize_lump(self, t: int, name: str, size: int, out: list[Event]) -> None:
        if size == self._lump_size(name):
            return
        if name in self._lumps:
            self.release(t, self._lumps.pop(name), out)
        if size:
            self._lumps[name] = self._produce(t, name, size, out)

    def _produce(self, t: int, name: str, size: int, out: list[Event]) -> TensorProduce:
        block = TensorProduce(
            t, next(self._ids), size, None, self.device, name, scope="", preexisting=name == OLDER
        )
        self.held += size
        out.append(block)
        return block
