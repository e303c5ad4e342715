"""MegEngine's graph profile: each operator of a compiled graph, timed once.

The file's size follows the graph, not the length of the run, so it is read whole.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from streamprof.base.errors import InputError
from streamprof.base.version import LOG_VERSION
from streamprof.events import Anomaly, Event, Header, Note, Operator, Timing
from streamprof.events.base import Size
from streamprof.readers.io.source import ReadOptions, Source
from streamprof.readers.megengine.names import operator_scope

MAX_BYTES = 2**30

PartT = TypeVar("PartT")

_SIGN = re.compile(
    rb'"graph_exec"\s*:\s*\{|\A\s*\{\s*"profiler"\s*:\s*\{\s*"(?:host|device|opr_\w+)"\s*:\s*\{'
)
_ANOMALIES = {
    "missing_section": "the profile lacks a section; the figures from it are N/A",
    "unreadable_entry": "an entry of the profile could not be read; its figures are N/A",
    "unknown_operator": "times were given for an operator that is not in the graph, and left out",
    "unknown_variable": "an operator named a variable that is not in the graph; its dtype is N/A",
}


class _Node(Struct):
    name: str
    type: str
    input: tuple[str | int, ...] = ()
    output: tuple[str | int, ...] = ()


class _Footprint(Struct):
    computation: Size | None = None
    memory: Size | None = None
    in_shapes: tuple[tuple[int, ...], ...] | None = None
    out_shapes: tuple[tuple[int, ...], ...] | None = None
    in_layouts: tuple[tuple[int, ...] | None, ...] | None = None
    param: Any = None


class _Layout(Struct):
    dtype: str | None = None
    stride: tuple[int, ...] | None = None


class _Plan(Struct):
    layout: _Layout | None = None


class _Variable(Struct):
    mem_plan: _Plan | None = None


def recognise(head: bytes) -> bool:
    return (
        head.lstrip().startswith(b"{")
        and (b'"graph_exec"' in head or b'"profiler"' in head)
        and b'"traceEvents"' not in head
        and _SIGN.search(head) is not None
    )


def read(source: Source, options: ReadOptions) -> Iterator[list[Event]]:
    profile = _Profile(_load(source), source.name)
    operators = profile.operators()
    yield [
        Header(LOG_VERSION, source="megengine-graph"),
        Note("A graph profile has operator times but no tensor lifetimes: use streamprof ops."),
        *operators,
        *(Anomaly(name, _ANOMALIES[name], count) for name, count in profile.repairs.items()),
    ]


def _load(source: Source) -> object:
    text = source.read_all(MAX_BYTES).decode(errors="replace")
    try:
        try:
            return msgspec.json.decode(text)
        except msgspec.DecodeError:  # Python writes NaN and Infinity, and C++ raw controls
            lenient = json.loads(text, strict=False, parse_constant=lambda _: None)
            return json.loads(json.dumps(lenient, ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{source.name} is a cut or damaged MegEngine graph profile ({error}); "
            "copy or write it again"
        ) from error


def _section(document: object, *keys: str) -> dict[str, Any] | None:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else None


class _Profile:
    def __init__(self, document: object, name: str) -> None:
        nodes = _section(document, "graph_exec", "operator")
        if nodes is None:
            raise InputError(
                f"{name} is a MegEngine graph profile without graph_exec.operator; "
                "save the whole result of get_profile()"
            )
        self.repairs: Counter[str] = Counter()
        self._nodes = nodes
        self._variables = self._expected(_section(document, "graph_exec", "var"))
        self._host = self._expected(_section(document, "profiler", "host"))
        self._device = self._expected(_section(document, "profiler", "device"))
        self._footprints = _section(document, "profiler", "opr_footprint") or {}
        if unknown := (self._host.keys() | self._device.keys()) - nodes.keys():
            self.repairs["unknown_operator"] = len(unknown)

    def _expected(self, section: dict[str, Any] | None) -> dict[str, Any]:
        if section is None:
            self.repairs["missing_section"] += 1
        return section or {}

    def _typed(self, entry: object, kind: type[PartT]) -> PartT | None:
        try:
            return None if entry is None else msgspec.convert(entry, kind, strict=False)
        except msgspec.ValidationError:
            self.repairs["unreadable_entry"] += 1
            return None

    def _timings(self, entry: object) -> tuple[Timing, ...]:
        parts = (self._typed(entry, dict[str, Any]) or {}).values()
        return tuple(filter(None, (self._typed(part, Timing) for part in parts)))

    def _layout(self, variable_id: str | int) -> _Layout:
        if self._variables and str(variable_id) not in self._variables:
            self.repairs["unknown_variable"] += 1
        variable = self._typed(self._variables.get(str(variable_id)), _Variable)
        return (variable and variable.mem_plan and variable.mem_plan.layout) or _Layout()

    def operators(self) -> list[Operator]:
        """In the file's order, which breaks ties; so they all have one `t`."""
        operators = []
        for node_id, entry in self._nodes.items():
            host = self._timings(self._host.get(node_id))
            device = self._timings(self._device.get(node_id))
            if host or device:
                node = self._typed(entry, _Node) or _Node(f"operator {node_id}", "unknown")
                operators.append(self._operator(node_id, node, host, device))
        return operators

    def _operator(
        self, node_id: str, node: _Node, host: tuple[Timing, ...], device: tuple[Timing, ...]
    ) -> Operator:
        footprint = self._typed(self._footprints.get(node_id), _Footprint) or _Footprint()
        outputs = [self._layout(variable_id) for variable_id in node.output]
        # The footprint leaves out the workspace, which is the last output.
        strides = tuple(layout.stride for layout in outputs[: len(footprint.out_shapes or ())])
        return Operator(
            t=0,
            name=node.name,
            type=node.type,
            id=node_id,
            scope=operator_scope(node.name),
            host=host,
            device=device,
            computation=footprint.computation,
            memory=footprint.memory,
            input_shapes=footprint.in_shapes,
            output_shapes=footprint.out_shapes,
            input_dtypes=tuple(self._layout(variable_id).dtype for variable_id in node.input),
            input_strides=footprint.in_layouts,
            output_dtypes=tuple(layout.dtype for layout in outputs),
            output_strides=strides if any(strides) else None,
            params=footprint.param or None,
        )
