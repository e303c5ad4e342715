"""The life of a tensor, and the scopes and steps around it."""

from typing import Annotated, Literal

from msgspec import Meta

from streamprof.events.base import Address, Remark, Size, TimedEvent

MAX_DIMENSIONS = 64
OLDER = "(older than the recording)"  # what readers call such memory, for want of a name

Shape = Annotated[tuple[Size, ...], Meta(max_length=MAX_DIMENSIONS)]
Strides = Annotated[tuple[int, ...], Meta(max_length=MAX_DIMENSIONS)]


class TensorDeclare(TimedEvent, tag="declare"):
    """Names a tensor, usually before it has memory."""

    id: int
    name: str
    category: str | None = None


class TensorProduce(TimedEvent, tag="produce"):
    """The tensor now holds memory: `size` bytes, or the span of its layout."""

    id: int
    size: Size | None = None
    addr: Address | None = None
    device: str = "cpu"
    name: str | None = None
    tid: int = 0
    dtype: str | None = None
    shape: Shape | None = None
    strides: Strides | None = None
    base: int | None = None
    category: str | None = None
    scope: str | None = None  # stands in for the thread's open scopes
    stack: int | None = None
    op: str | None = None
    stream: int | None = None
    unpadded: Size | None = None  # where dtype and shape do not give it
    preexisting: bool = False  # older than the recording
    only: Literal["count", "draw"] | None = None  # has no chunk; adds no bytes
    block: Size | None = None  # the allocator's whole block, where `size` is the request


# Decoding these makes no new string, which is an eighth of a live tensor's memory.
_CommonDevice = Literal[
    "cpu", "cuda", "cuda:0", "cuda:1", "cuda:2", "cuda:3", "cuda:4", "cuda:5", "cuda:6", "cuda:7"
]
_CommonDtype = Literal[
    "bfloat16", "float16", "float32", "float64", "bool", "uint8", "int8", "int32", "int64"
]


class PlainProduce(TimedEvent, tag="produce", forbid_unknown_fields=True, kw_only=True):
    """The commonest `TensorProduce`, which is quicker to decode and to book. It reads like one."""

    id: int
    tid: int = 0
    device: _CommonDevice = "cpu"
    addr: Size
    size: Size
    dtype: _CommonDtype | None = None
    shape: Shape | None = None
    name: str | None = None

    strides = base = category = scope = stack = op = stream = unpadded = only = block = None
    preexisting = False


class TensorRelease(TimedEvent, tag="release"):
    """The tensor no longer holds memory."""

    id: int
    pending: bool = False  # the allocator cannot reuse it before a `release_complete`


class TensorUse(TimedEvent, tag="use"):
    """An operator that read or wrote these tensors has finished."""

    ids: tuple[int, ...]


class Scope(TimedEvent, tag="scope"):
    """Opens a scope on thread `tid`."""

    name: str
    tid: int = 0
    detail: bool = False  # a reader adds it only on request, so it is not counted as an event


class ScopeFinish(TimedEvent, tag="scope_finish"):
    """Closes the innermost scope of that name on thread `tid`."""

    name: str
    tid: int = 0
    detail: bool = False  # a reader adds it only on request, so it is not counted as an event


class Step(TimedEvent, tag="step"):
    """An iteration begins."""

    step: int


class Phase(Remark, tag="phase"):
    """The part of an iteration that the events after this line belong to.

    It is "forward", "backward", "optimizer", "evaluation" (a forward pass without gradients), or
    "" for anything else.
    """

    phase: str
