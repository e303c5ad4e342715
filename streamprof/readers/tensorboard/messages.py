"""Makes and reads the messages of schemas/tensorboard.proto."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from streamprof.base.files import dump_json
from streamprof.base.protos import message_class
from streamprof.base.text import encodable

HPARAMS_PLUGIN, SCALARS_PLUGIN, OUR_PLUGIN = "hparams", "scalars", "streamprof"
EXPERIMENT_TAG = "_hparams_/experiment"
START_TAG = "_hparams_/session_start_info"
END_TAG = "_hparams_/session_end_info"
OUTCOME_TAG = "_streamprof_/outcome"
STATUSES = ("unknown", "success", "failure", "running")  # by their number
FLOAT32, FLOAT64 = 1, 2
HPARAM_TYPES = {"string_value": 1, "bool_value": 2, "number_value": 3}

Event = message_class("tensorboard.Event")
HParamsData = message_class("tensorboard.HParamsData")
Value = message_class("tensorboard.Value")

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
