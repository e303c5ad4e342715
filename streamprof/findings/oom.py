"""The verdict on a failed request."""

from typing import NamedTuple

from streamprof.base.units import format_size, plural
from streamprof.findings.words import about_tensor, holder_lines, site_name, when
from streamprof.ledger.handler import Handler, Settings
from streamprof.snapshot import Device, Snapshot
from streamprof.snapshot.allocator import FailedRequest, Pool
from streamprof.snapshot.findings import Finding

# A full device always has a few free bytes, and a driver context. Less than this is no cause.
LEAST_CACHED = 0.02  # of the reserved bytes
LEAST_OUTSIDE = 0.15  # of the capacity

OOM_TOPIC = "Out of memory on "  # begins the lines in `unchecked`

_SMALL_REQUEST = 2**20
_SEGMENT_SLACK = 20 * 2**20  # a new segment may be this much larger than the request
_SHOWN = 3

_SHRINK = (
    "Hold less at once: a smaller batch or sequence, activation checkpointing, lower precision, "
    "or sharding. Start with the largest holder."
)


class _Verdict(NamedTuple):
    name: str
    bytes: int
    cause: str
    evidence: list[str]
    advice: str


class OomHandler(Handler):
    def __init__(self, settings: Settings) -> None:
        self._capacity = settings.capacity

    def report(self, snapshot: Snapshot) -> None:
        for name, device in snapshot.devices.items():
            seen = set()
            for request in device.ooms:
                verdict = _Failure(request, device.capacity or self._capacity).verdict()
                if verdict.name not in seen:
                    seen.add(verdict.name)
                    snapshot.findings.append(_finding(snapshot, name, device, request, verdict))
            if "unknown" in seen:
                snapshot.unchecked.append(
                    f"{OOM_TOPIC}{name}: the input lacks the request's size, the reserved "
                    "bytes or the device's size. Give --capacity, or record a CUDA memory snapshot."
                )


def _finding(
    snapshot: Snapshot, name: str, device: Device, request: FailedRequest, verdict: _Verdict
) -> Finding:
    size = "" if request.size is None else f" for {format_size(request.size)}"
    facts = [
        (request.live.bytes, "live"),
        (request.reserved_bytes, "reserved"),
        (request.device_free, "free on the device"),
    ]
    state = ", ".join(f"{format_size(n)} {what}" for n, what in facts if n is not None)
    where = when(snapshot, request.t, request.step, request.scope, request.line)
    evidence = [f"A request{size} failed {where}.", f"At that moment: {state}.", *verdict.evidence]
    if device.oom_count > 1:
        evidence.append(f"{device.oom_count:,} requests failed on {name} in all.")
    return Finding(
        "oom",
        name,
        verdict.bytes,
        f"Out of memory on {name}: {verdict.cause}",
        evidence,
        verdict.advice,
        scope=request.scope,
        line=request.line or None,
        verdict=verdict.name,
    )


class _Failure:
    def __init__(self, request: FailedRequest, capacity: int | None) -> None:
        self._request, self._capacity = request, capacity
        self._size = request.size or 0
        self._live = request.live.bytes
        self._reserved = max(request.reserved_bytes or 0, self._live)
        self._device_free = request.device_free or 0
        self._own = [pool for pool in request.pools if self._serves(pool)]
        if request.pools:
            self._cached = sum(pool.free_bytes + pool.pending_bytes for pool in request.pools)
            self._own_cached = sum(pool.free_bytes for pool in self._own)
        else:
            self._cached = self._own_cached = self._reserved - self._live

    def _serves(self, pool: Pool) -> bool:
        """A cached block serves only its own stream, pool and class of sizes."""
        segment_type = "small" if self._size <= _SMALL_REQUEST else "large"
        return (
            pool.pool is None
            and pool.segment_type in (None, segment_type)
            and self._request.stream in (None, pool.stream)
        )

    def verdict(self) -> _Verdict:
        request, size = self._request, self._size
        if request.size is None:
            full = self._capacity is not None and self._live >= (1 - LEAST_OUTSIDE) * self._capacity
            return self._too_many_live_bytes() if full else self._unknown()
        if self._device_free >= size + _SEGMENT_SLACK:
            return self._capped()
        missing = size - self._device_free
        if self._cached >= max(missing, LEAST_CACHED * self._reserved, 1):
            ours = self._own_cached >= max(missing, LEAST_CACHED * self._reserved / 2)
            return self._fragmentation() if ours else self._other_pool()
        if self._capacity is not None:
            outside = self._capacity - self._reserved - self._device_free
            if outside >= max(missing - self._cached, LEAST_OUTSIDE * self._capacity):
                # Without the reserved bytes, they may as well be the allocator's own cache.
                return self._unknown() if request.reserved_bytes is None else self._outside(outside)
        elif request.reserved_bytes is None:
            return self._unknown()
        return self._too_many_live_bytes()

    def _holders(self) -> list[str]:
        held = self._request.live
        lines = holder_lines(held, _SHOWN)
        if held.preexisting_bytes:
            lines.append(f"{format_size(held.preexisting_bytes)} is older than the recording.")
        return lines

    def _too_many_live_bytes(self) -> _Verdict:
        held = self._request.live
        evidence = []
        short = self._size - self._cached - self._device_free
        if short > 0 and None not in (self._request.device_free, self._request.reserved_bytes):
            evidence.append(
                "Fragmentation is not the cause: with every free byte in one block, the request "
                f"would still be {format_size(short)} short."
            )
        advice = _SHRINK
        if self._size > self._live:
            advice = "The request is larger than all that is live: check its shape, or split it."
        cause = f"too many live bytes, {format_size(held.bytes)} in {plural(held.count, 'tensor')}"
        return _Verdict("live_bytes", held.bytes, cause, evidence + self._holders(), advice)

    def _fragmentation(self) -> _Verdict:
        free = format_size(self._own_cached)
        advice = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        if not self._own:
            evidence = [
                f"{free} was reserved but free. The input lists no segments, so some of it may "
                "belong to other streams; a CUDA memory snapshot would tell."
            ]
        else:
            largest = max(pool.largest_free_block for pool in self._own)
            evidence = [
                f"{free} was free for it, and the largest block was {format_size(largest)}."
            ]
            if largest >= self._size:
                evidence.append("That block was not split for it, as under max_split_size_mb.")
                advice = "Raise max_split_size_mb, or set expandable_segments:True in its place."
            elif any(pool.expandable for pool in self._own):
                advice = "Make the long-lived tensors first, so that they do not split free ranges."
        cause = f"fragmentation, {free} is free but in no block that will do"
        return _Verdict("fragmentation", self._own_cached, cause, evidence + self._pins(), advice)

    def _pins(self) -> list[str]:
        request = self._request
        lines = {group.stack: group.line for group in request.live.groups}
        return [
            f"{about_tensor(tensor)} from {site_name(tensor.scope, lines.get(tensor.stack, ''))} "
            f"pins a segment with {format_size(free)} free."
            for tensor, free in zip(
                request.pinning[:_SHOWN], request.pinned_free_bytes, strict=False
            )
        ]

    def _other_pool(self) -> _Verdict:
        others = [pool for pool in self._request.pools if not self._serves(pool)]
        others.sort(key=lambda pool: -pool.free_bytes)
        free = self._cached - self._own_cached
        evidence = [f"Only {format_size(self._own_cached)} was free in the request's own pool."]
        evidence += [
            f"{format_size(pool.free_bytes)} was free in {_pool_name(pool)}."
            for pool in others[:_SHOWN]
            if pool.free_bytes
        ]
        pending = sum(pool.pending_bytes for pool in self._request.pools)
        if pending:
            evidence.append(f"{format_size(pending)} was released, but still used by a stream.")
        if 2 * pending > free or not others:
            advice = "Synchronise the streams that record_stream named before this point."
        elif others[0].pool is not None:
            advice = "Delete the CUDA graphs that own the private pool, or let them share one pool."
        elif self._request.stream not in (None, others[0].stream):
            advice = "Allocate on one stream, or free the other stream's tensors before this point."
        else:
            advice = "Keep fewer tensors of the other size class alive, or pack them into one."
        cause = f"{format_size(free)} is free, but in another pool or stream"
        return _Verdict("other_pool", free, cause, evidence, advice)

    def _outside(self, outside: int) -> _Verdict:
        capacity = format_size(self._capacity or 0)
        use = "was in use" if self._request.device_free is not None else "was not to be had"
        return _Verdict(
            "outside_allocator",
            outside,
            f"{format_size(outside)} is taken outside the allocator",
            [f"Of the device's {capacity}, {format_size(outside)} {use} beyond what was reserved."],
            "Look for other processes on the device with nvidia-smi, and for libraries that "
            "allocate for themselves, such as NCCL or a second framework.",
        )

    def _capped(self) -> _Verdict:
        return _Verdict(
            "limit",
            self._device_free,
            "the device had room, but the allocator would not take it",
            [
                "It fits in the device's free memory, so a limit must have refused it.",
                *self._holders(),
            ],
            "Raise or remove torch.cuda.set_per_process_memory_fraction.",
        )

    def _unknown(self) -> _Verdict:
        cause = f"{format_size(self._live)} was live, and the input cannot show the cause"
        return _Verdict("unknown", self._live, cause, self._holders(), _SHRINK)


def _pool_name(pool: Pool) -> str:
    name = f"the {pool.segment_type} pool" if pool.segment_type else "the pool"
    if pool.pool is not None:
        name = f"private pool {pool.pool}"
    return f"{name} of stream {pool.stream}"
