"""Element widths, and the bytes that a layout touches."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache

# NumPy reads the bare names "float" and "int" as 64 bits; tensors follow PyTorch.
_ALIASES = {
    "bool": "bool",
    "bool_": "bool",
    "bool8": "bool",
    "pred": "bool",
    "byte": "uint8",
    "ubyte": "uint8",
    "char": "int8",
    "short": "int16",
    "ushort": "uint16",
    "int": "int32",
    "intc": "int32",
    "uintc": "uint32",
    "long": "int64",
    "longlong": "int64",
    "int_": "int64",
    "intp": "int64",
    "uint": "uint64",
    "ulong": "uint64",
    "ulonglong": "uint64",
    "uintp": "uint64",
    "half": "float16",
    "float": "float32",
    "single": "float32",
    "double": "float64",
    "float_": "float64",
    "longdouble": "float128",
    "chalf": "complex32",
    "cfloat": "complex64",
    "csingle": "complex64",
    "cdouble": "complex128",
    "complex": "complex128",
    "complex_": "complex128",
    "clongdouble": "complex256",
    "fp16": "float16",
    "fp32": "float32",
    "fp64": "float64",
    "bf16": "bfloat16",
    # MegEngine's
    **{f"quantizeds{bits}": f"qint{bits}" for bits in (1, 4, 8, 16, 32)},
    **{f"quantized{bits}asymm": f"quint{bits}" for bits in (4, 8)},
    **{f"{kind}b{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (1, 2, 4)},
}
_SIZED = re.compile(
    r"(?:q?u?int|b?float|complex|bits|datetime|timedelta)([1-9]\d{0,2})(?:_[a-z0-9]+?)??(?:_?x(\d))?"
)


@lru_cache(maxsize=256)
def canonical_dtype(dtype: str) -> str:
    name = dtype.strip().lower().rpartition(".")[2]  # "torch.float32", "np.int8"
    return _ALIASES.get(name, name)


@lru_cache(maxsize=256)
def dtype_bits(dtype: str) -> int | None:
    """The width of one element, or None for a name that we do not know."""
    name = canonical_dtype(dtype)
    if name == "bool":
        return 8
    match = _SIZED.fullmatch(name)
    if match is None:
        return None
    bits, lanes = match.groups()
    # An element of a quantised packed type is one value; of the others, a whole pack.
    return int(bits) * (int(lanes) if lanes and not name.startswith("q") else 1)


def whole_bytes(bits: int) -> int:
    return -(-bits // 8)


def unpadded_bytes(bits: int, shape: Sequence[int]) -> int:
    return whole_bytes(bits * math.prod(shape))


def layout_span(bits: int, shape: Sequence[int], strides: Sequence[int] | None) -> tuple[int, int]:
    """How many bytes lie below the first element, and how many are touched in all."""
    if strides is None or 0 in shape:
        return 0, unpadded_bytes(bits, shape)
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    below = -sum(reach for reach in reaches if reach < 0)
    return whole_bytes(below * bits), whole_bytes((1 + sum(map(abs, reaches))) * bits)


def contiguous_strides(shape: Sequence[int]) -> list[int]:
    strides, stride = [], 1
    for extent in reversed(shape):
        strides.append(stride)
        stride *= extent
    return strides[::-1]
