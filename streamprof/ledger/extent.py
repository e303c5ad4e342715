"""What a tensor's event does not simply say, or says at too great a length."""

from streamprof.base.dtypes import dtype_bits, layout_span
from streamprof.base.text import shorten
from streamprof.events import TensorDeclare, TensorProduce
from streamprof.events.base import INT64_MAX
from streamprof.events.quick import MAX_NAME
from streamprof.snapshot.anomalies import Anomalies

ADDRESS_LIMIT = 2**64


def cut_texts(event: TensorProduce | TensorDeclare, anomalies: Anomalies) -> None:
    """A live tensor keeps its events, so their texts must be short."""
    for field in ("name", "category", "op", "dtype", "device"):
        if text := getattr(event, field, None):
            setattr(event, field, shorten(text, MAX_NAME))
    anomalies.note(f"Names over {MAX_NAME:,} characters are cut in the middle.")


def extent_of(event: TensorProduce, anomalies: Anomalies) -> tuple[int | None, int | None]:
    """The low address and the size; None for what the event does not tell."""
    address, size = event.addr, event.size
    bits = dtype_bits(event.dtype) if event.dtype else None
    if bits is not None and event.shape is not None:
        strides = event.strides
        if strides is not None and len(strides) != len(event.shape):
            anomalies.repaired("bad_strides", "strides did not fit the shape and were ignored")
            strides = None
        below, span = layout_span(bits, event.shape, strides)
        if address is not None:
            address -= below
        if size is None and span <= INT64_MAX:
            size = span
    if address is not None and not 0 <= address < ADDRESS_LIMIT:
        anomalies.repaired("bad_address", "an address did not fit 64 bits and was ignored")
        address = None
    return address, size
