"""Turns the sorted memory events and steps into tensors, reserved totals and failures."""

from collections import Counter
from collections.abc import Iterator
from itertools import count

import numpy as np

from streamprof.events import (
    Anomaly,
    Event,
    Note,
    OutOfMemory,
    Phase,
    ReservedTotal,
    Step,
    TensorProduce,
    TensorRelease,
)
from streamprof.readers.io.spill import Rows
from streamprof.readers.torch_trace.ledger import Ledger, OlderMemory
from streamprof.readers.torch_trace.metadata import device_name
from streamprof.readers.torch_trace.origins import Origins
from streamprof.readers.torch_trace.records import MEMORY, OUT_OF_MEMORY, STEP
from streamprof.readers.torch_trace.scan import Scan

_REPAIRS = {
    "total_jump": "the allocator's total moved by more than the events explain, as when threads "
    "race or one is not profiled; live bytes follow the total, and the holder is a guess",
    "reused_address": "a block was allocated at a live address; the older one was released",
    "unknown_free": "a free matched no live block",
}


class MemoryEvents:
    def __init__(self, scan: Scan, base: int) -> None:
        self._scan = scan
        self._base = base
        self._origins = Origins(scan)
        self._ids = count(1)
        self._repairs: Counter[str] = Counter()
        self._step: int | None = None
        self._phase = ""
        names = {code: device_name(*device) for code, device in sorted(scan.devices.items())}
        by_name = {name: Ledger(name, self._ids) for name in names.values()}
        self._ledgers = {code: by_name[name] for code, name in names.items()}

    def batches(self) -> Iterator[list[Event]]:
        opening: list[Event] = []
        notes: list[str] = []
        for ledger, older in self._older_memory().items():
            ledger.open(self._base + self._scan.start, older, opening)
            notes += self._notes(ledger, older)
        yield [*map(Note, dict.fromkeys(notes)), *opening]
        for rows in self._scan.moments:
            yield self._events(rows)
        yield [Anomaly(name, _REPAIRS[name], n) for name, n in self._repairs.items()]

    def _older_memory(self) -> dict[Ledger, OlderMemory]:
        """A pass ahead of the main one. It ends early if every device starts empty."""
        found: dict[Ledger, OlderMemory] = {}
        for rows in self._scan.moments:
            rows = rows[rows["kind"] != STEP]
            changes = np.where(rows["kind"] == MEMORY, rows["size"], 0)
            for first in np.sort(np.unique(rows["device"], return_index=True)[1]):
                total, change = int(rows["total"][first]), int(changes[first])
                older = OlderMemory(max(total - change, 0) if total >= 0 else None)
                found.setdefault(self._ledgers[rows["device"][first]], older)
            open_ = {
                code: found[ledger]
                for code, ledger in self._ledgers.items()
                if ledger in found and found[ledger].rest != 0
            }
            if not open_ and found.keys() >= set(self._ledgers.values()):
                break
            columns = (rows["device"].tolist(), changes.tolist(), rows["addr"].tolist())
            for device, change, addr in zip(*columns, strict=True):
                if change and device in open_:
                    open_[device].see(change, addr)
        return found

    def _notes(self, ledger: Ledger, older: OlderMemory) -> Iterator[str]:
        """What the figures of a device that has just been opened leave out, or add."""
        if older.rest is None:
            yield (
                "This trace has no allocator totals: memory older than it counts only if it is "
                "freed, and without addresses a free is matched to the newest block of its size."
            )
            if ledger.held:
                yield (
                    f"On {ledger.device} the trace frees {ledger.held:,} bytes that it never "
                    "allocated. They count from its start, so the peak is that much above the "
                    "largest running sum of its events."
                )
            return
        totals = self._scan.highest_totals
        highest = max(totals[code] for code, each in self._ledgers.items() if each is ledger)
        if ledger.held > highest:
            yield (
                f"On {ledger.device} the peak is the memory before the trace's first event, a "
                f"free. The largest 'Total Allocated' after that is {highest:,} bytes."
            )
        if ledger.device == "cpu" and older.rest:
            yield (
                "On the CPU, memory older than the trace is what earlier profiling in the process "
                "left on the counter; some of it may have been freed while no profiler ran."
            )
        elif ledger.device == "cpu":
            yield "On the CPU the profiler sees only memory that is allocated while it runs."

    def _events(self, rows: Rows) -> list[Event]:
        requests = ((rows["kind"] == MEMORY) & (rows["size"] > 0)) | (rows["kind"] == OUT_OF_MEMORY)
        places, stacks, defined = self._origins.of(rows["t"][requests], rows["tid"][requests])
        origins = zip(places, stacks, rows["tid"][requests].tolist(), strict=True)
        out: list[Event] = [*defined]
        append, ledgers, ids, use = out.append, self._ledgers, self._ids, self._origins.use
        columns = [rows[name].tolist() for name in ("kind", "device", "size", "addr", "total")]
        times, reserves = (rows["t"] + self._base).tolist(), rows["reserved"].tolist()
        for t, reserved, kind, device, size, addr, total in zip(
            times, reserves, *columns, strict=True
        ):
            if kind == STEP:
                self._begin_step(t, size, out)
                continue
            ledger = ledgers[device]
            if reserved != ledger.reserved and reserved >= 0:
                ledger.reserved = reserved
                append(ReservedTotal(t, ledger.device, reserved))
            if kind == OUT_OF_MEMORY:
                self._follow_total(ledger, t, total, out)
                place, stack, tid = next(origins)
                wanted = size if size > 0 else None
                append(
                    OutOfMemory(t, ledger.device, wanted, tid=tid, scope=place.scope, stack=stack)
                )
            elif size > 0:
                key = addr or ledger.size_keys.key(size)
                if key in ledger.blocks:
                    self._repairs["reused_address"] += 1
                    ledger.release(t, ledger.blocks.pop(key), out)
                if ledger.held + size != total:  # before the block, lest it make a false peak
                    self._follow_total(ledger, t, total - size, out)
                place, stack, tid = next(origins)
                phase, category = use(place.phase, stack)
                # Keywords would take three times as long.
                produce = ledger.blocks[key] = TensorProduce(
                    t, next(ids), size, addr or None, ledger.device, place.name, tid,
                    None, None, None, None, category, place.scope, stack, place.op,
                )  # fmt: skip
                if phase != self._phase:
                    self._phase = phase
                    append(Phase(phase))
                ledger.held += size
                append(produce)
            else:
                block = (
                    ledger.blocks.pop(addr or ledger.size_keys.key(size), None) if size else None
                )
                if block is not None:
                    ledger.held -= block.size  # type: ignore[operator]
                    append(TensorRelease(t, block.id))
                elif size:
                    self._repairs["unknown_free"] += 1
                if ledger.held != total:
                    self._follow_total(ledger, t, total, out)
        return out

    def _begin_step(self, t: int, step: int, out: list[Event]) -> None:
        if step != self._step:  # several threads may mark one step
            self._step = step
            out.append(Step(t, step))

    def _follow_total(self, ledger: Ledger, t: int, total: int, out: list[Event]) -> None:
        if total >= 0 and total != ledger.held:
            self._repairs["total_jump"] += 1
            ledger.reconcile(t, total, out)
