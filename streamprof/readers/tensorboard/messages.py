"""The parts of TensorBoard's messages that scalars and the HParams plugin use."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from streamprof.base.files import dump_json
from streamprof.base.protos import message_classes
from streamprof.base.text import encodable

HPARAMS_PLUGIN, SCALARS_PLUGIN, OUR_PLUGIN = "hparams", "scalars", "streamprof"
EXPERIMENT_TAG = "_hparams_/experiment"
START_TAG = "_hparams_/session_start_info"
END_TAG = "_hparams_/session_end_info"
OUTCOME_TAG = "_streamprof_/outcome"
STATUSES = ("unknown", "success", "failure", "running")  # by their number
FLOAT32, FLOAT64 = 1, 2
HPARAM_TYPES = {"string_value": 1, "bool_value": 2, "number_value": 3}

_CLASSES = message_classes(
    "streamprof_tensorboard",
    {
        "Event": [
            "double wall_time = 1",
            "int64 step = 2",
            "string file_version = 3",
            "Summary summary = 5",
        ],
        "Summary": ["repeated SummaryValue value = 1"],
        "SummaryValue": [
            "string tag = 1",
            "oneof value: float simple_value = 2",
            "oneof value: Tensor tensor = 8",
            "Metadata metadata = 9",
        ],
        "Metadata": ["Plugin plugin_data = 1"],
        "Plugin": ["string plugin_name = 1", "bytes content = 2"],
        "Tensor": [
            "int32 dtype = 1",
            "Shape tensor_shape = 2",
            "bytes tensor_content = 4",
            "repeated float float_val = 5",
            "repeated double double_val = 6",
        ],
        "Shape": ["repeated Dimension dim = 2"],
        "Dimension": ["int64 size = 1"],
        "HParamsData": [
            "int32 version = 1",
            "oneof data: Experiment experiment = 2",
            "oneof data: SessionStart start = 3",
            "oneof data: SessionEnd end = 4",
        ],
        "SessionStart": [
            "map<string, Value> hparams = 1",
            "string model_uri = 2",
            "string monitor_url = 3",
            "string group_name = 4",
            "double start_time_secs = 5",
        ],
        "SessionEnd": ["int32 status = 1", "double end_time_secs = 2"],
        "Value": [
            "oneof kind: double number_value = 2",
            "oneof kind: string string_value = 3",
            "oneof kind: bool bool_value = 4",
        ],
        "Experiment": [
            "string description = 1",
            "double time_created_secs = 3",
            "repeated HParamInfo hparam_infos = 4",
            "repeated MetricInfo metric_infos = 5",
        ],
        "HParamInfo": [
            "string name = 1",
            "int32 type = 4",
            "oneof domain: Values domain_discrete = 5",
            "oneof domain: Interval domain_interval = 6",
            "bool differs = 7",
        ],
        "Values": ["repeated Value values = 1"],
        "Interval": ["double min_value = 1", "double max_value = 2"],
        "MetricInfo": ["MetricName name = 1"],
        "MetricName": ["string group = 1", "string tag = 2"],
    },
)
Event, HParamsData, Value = _CLASSES["Event"], _CLASSES["HParamsData"], _CLASSES["Value"]

_EXACT = 2**53  # a double holds every integer below this


class Outcome(Struct):
    """Our own last record in a run: what float32 scalars cannot say, or not exactly."""

    trace: str  # the fingerprint of the input
    peak_bytes: int
    device: str | None
    oom_count: int
    complete: bool
    anomalies: dict[str, int]


def flattened(hparams: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Numbers, booleans and text under dotted names. A list becomes its JSON; null is unset."""
    for key, value in hparams.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        elif isinstance(value, list | tuple):
            yield f"{prefix}{key}", dump_json(value).decode()
        elif isinstance(value, int) and abs(value) > _EXACT:
            yield f"{prefix}{key}", str(value)
        elif value is not None:
            yield f"{prefix}{key}", value


def as_value(value: Any) -> Any:
    if isinstance(value, bool):
        return Value(bool_value=value)
    if isinstance(value, int | float):
        return Value(number_value=value)
    return Value(string_value=encodable(str(value)))


def plain_hparams(start: Any) -> dict[str, Any]:
    """Whole numbers become integers again. NaN is unset, as it is in TensorBoard."""
    hparams: dict[str, Any] = {}
    for key, message in sorted(start.hparams.items()):
        kind = message.WhichOneof("kind")
        value = getattr(message, kind) if kind else None
        if isinstance(value, float) and value.is_integer() and abs(value) <= _EXACT:
            hparams[key] = int(value)
        elif kind and (not isinstance(value, float) or math.isfinite(value)):
            hparams[key] = value
    return hparams


def version_event(wall_time: float) -> Any:
    return Event(wall_time=wall_time, file_version="brain.Event:2")


def scalars_event(wall_time: float, step: int, scalars: Mapping[str, float]) -> Any:
    values = [{"tag": encodable(tag), "simple_value": value} for tag, value in scalars.items()]
    return Event(wall_time=wall_time, step=step, summary={"value": values})


def plugin_event(wall_time: float, tag: str, plugin: str, content: bytes) -> Any:
    """A record whose data lives in its metadata, beside an empty tensor."""
    value = {
        "tag": tag,
        "tensor": {"dtype": FLOAT32, "tensor_shape": {"dim": [{}]}},
        "metadata": {"plugin_data": {"plugin_name": plugin, "content": content}},
    }
    return Event(wall_time=wall_time, summary={"value": [value]})


def hparams_event(wall_time: float, tag: str, **data: Any) -> Any:
    content = HParamsData(**data).SerializeToString(deterministic=True)
    return plugin_event(wall_time, tag, HPARAMS_PLUGIN, content)
