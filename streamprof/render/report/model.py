"""The data that the page draws.

JavaScript's numbers end at 2^53. So geometry comes as offsets, from the trace's start and within
the address axis, and exact times and addresses come as strings.
"""

import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from streamprof.base.files import dump_json
from streamprof.base.text import printable, shorten
from streamprof.events.frames import describe, origin
from streamprof.render.report.sections import Section, custom_sections
from streamprof.render.svg.axes import AddressAxis, Band, flow_spans
from streamprof.render.svg.chunks import shade_limits
from streamprof.render.text.summary import caveats, devices_by_peak, oom_line, overview, place
from streamprof.snapshot import Device, Snapshot
from streamprof.snapshot.history import Timeline
from streamprof.snapshot.holdings import Holdings

MAX_DATA_BYTES = 4_900_000  # leaves room for the page itself within 5 MiB
AXIS_HEIGHT = 420


class _Detail(NamedTuple):
    text: int  # characters of a name
    frames: int
    rows: int  # chunks, groups and steps of one device
    sections: int  # rows of a section's table


# From the finest down; the first that fits is used.
_DETAILS = (
    _Detail(1000, 200, 5000, 5000),
    _Detail(200, 40, 5000, 1000),
    _Detail(80, 10, 1000, 200),
    _Detail(60, 3, 100, 50),
)


class _Model:
    def __init__(self, snapshot: Snapshot, detail: _Detail) -> None:
        self._snapshot = snapshot
        self._detail = detail
        self.texts: dict[str, int] = {"": 0}

    def text(self, words: str | None) -> int:
        """Its place in the table of texts, since names repeat a great deal."""
        return self.texts.setdefault(shorten(words or "", self._detail.text), len(self.texts))

    def stacks(self) -> dict[str, list[tuple[int, str]]]:
        """Innermost first. Where a stack is too deep, C++ frames go before Python's."""
        stacks = {}
        for stack, frames in self._snapshot.stacks.items():
            if len(frames) > self._detail.frames:
                frames = tuple(frame for frame in frames if origin(frame) != "native") or frames
            stacks[stack] = [
                (self.text(describe(frame)), origin(frame)[0])
                for frame in frames[: self._detail.frames]
            ]
        return stacks

    def device(self, name: str, device: Device) -> dict[str, Any]:
        snapshot, peak, reserved = self._snapshot, device.peak, device.reserved
        start, steps = snapshot.start, device.steps
        return {
            "name": printable(name),
            "model": printable(device.model or ""),
            "capacity": device.capacity,
            "liveBytes": device.live_bytes,
            "liveCount": device.live_count,
            "peak": {
                **self._holdings(peak),
                "t": peak.t - start,
                "place": printable(place(snapshot, peak.t, peak.step, peak.scope)),
            },
            "ooms": [
                {"t": oom.t - start, "words": printable(oom_line(snapshot, oom))}
                for oom in device.ooms
            ],
            "oomCount": device.oom_count,
            "steps": [
                (row.t - start, str(row.step), str(row.last_step))
                for row in steps[:: len(steps) // self._detail.rows + 1]
            ],
            "timeline": _curve(device.timeline),
            "reserved": reserved
            and {
                "peakBytes": reserved.peak_bytes,
                "timeline": reserved.timeline and _curve(reserved.timeline),
            },
            "flow": self._flow(device),
        }

    def _holdings(self, held: Holdings) -> dict[str, Any]:
        groups = [
            [*map(self.text, (g.name, g.scope, g.category, g.line)), _id(g.stack), g.bytes, g.count]
            for g in held.groups[: self._detail.rows]
        ]
        if rest := held.groups[self._detail.rows :]:
            other = self.text("(other)")
            totals = sum(group.bytes for group in rest), sum(group.count for group in rest)
            groups.append([other, other, 0, 0, None, *totals])
        return {
            "bytes": held.bytes,
            "exact": f"{held.bytes:,}",
            "count": held.count,
            "preexistingBytes": held.preexisting_bytes,
            "groups": groups,
        }

    def _flow(self, device: Device) -> dict[str, Any]:
        flow, start = device.flow, self._snapshot.start
        segments = device.reserved.segments if device.reserved else []
        spans = [*flow_spans(flow), *(Band(False, s.addr, s.addr + s.size) for s in segments)]
        axis = AddressAxis(spans, AXIS_HEIGHT, AXIS_HEIGHT)

        def y(address: int, packed: bool = False) -> float:
            return AXIS_HEIGHT - axis.y(address, packed)

        chunks = flow.chunks[: self._detail.rows]
        end = self._snapshot.t
        return {
            "scale": axis.scale,
            "bands": [
                (y(b.low, b.packed), str(b.low), b.high - b.low, b.packed) for b in axis.bands
            ],
            "gaps": [(AXIS_HEIGHT - top, min(size, 2**64)) for top, size in axis.marked_gaps()],
            "unmarkedGaps": axis.unmarked_gaps,
            "folded": flow.folded + len(flow.chunks) - len(chunks),
            "chunks": [
                (
                    *(str(c.start - start), str(c.end - start), y(c.addr, c.packed), c.size),
                    *map(self.text, (c.name, c.scope, c.layout, c.category)),
                    *(None if c.packed else hex(c.addr), _id(c.stack), int(c.live), int(c.view)),
                )
                for c in chunks
            ],
            "segments": [
                (s.start - start, (end if s.end is None else s.end) - start, y(s.addr), s.size)
                for s in segments[: self._detail.rows]
            ],
            "density": [
                {
                    "bucket": density.bucket,
                    "rowBytes": density.row_bytes,
                    "rows": [y(row, density.packed) for row in density.rows],
                    "levels": density.levels,
                }
                for density in (flow.density if self._detail != _DETAILS[-1] else ())
            ],
        }


def _id(stack: int | None) -> str | None:
    return None if stack is None else str(stack)


def _curve(timeline: Timeline) -> dict[str, Any]:
    parts = [(printable(name), levels) for name, levels in timeline.by_category.items()]
    return {"bucket": timeline.bucket, "min": timeline.min, "max": timeline.max, "parts": parts}


def _findings(snapshot: Snapshot) -> list[dict[str, Any]]:
    return [
        {
            "title": printable(finding.title),
            "evidence": list(map(printable, finding.evidence)),
            "advice": printable(finding.advice),
            "bytes": finding.bytes,
        }
        for finding in snapshot.findings
    ]


def page_data(
    snapshot: Snapshot,
    sections: Sequence[Section] = (),
    reopen: Sequence[str] = ("FILE",),
    remarks: Sequence[str] = (),
) -> dict[str, Any]:
    """`reopen` is the arguments with which another command reads the same input."""
    sections = [*sections, *custom_sections(snapshot)]
    for detail in _DETAILS:
        model = _Model(snapshot, detail)
        shortened = ["Names and stacks are shortened, to keep this page small."]
        notes = [*remarks, *snapshot.notes, *(shortened if detail != _DETAILS[0] else ())]
        data = {
            "title": printable(snapshot.name or "trace"),
            "overview": printable(overview(snapshot)),
            "complete": snapshot.complete,
            "warnings": list(map(printable, caveats(snapshot))),
            "notes": list(map(printable, notes)),
            "findings": _findings(snapshot),
            "unchecked": list(map(printable, snapshot.unchecked)),
            "clock": snapshot.clock,
            "start": str(snapshot.start),
            "lead": snapshot.start - snapshot.origin,
            "span": snapshot.t - snapshot.start,
            "shadeLimits": shade_limits(snapshot.t - snapshot.start),
            "flowCommand": printable(shlex.join(["streamprof", "flow", *reopen])),
            "devices": [model.device(*device) for device in devices_by_peak(snapshot)],
            "stacks": model.stacks(),
            "sections": [section.data(detail.sections, detail.text) for section in sections],
            "texts": list(map(printable, model.texts)),
        }
        encoded = dump_json(data)
        if len(encoded) + 5 * encoded.count(b"<") <= MAX_DATA_BYTES:
            break
    return data
