"""XLA's shapes: their text, and the bytes that their elements need."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from streamprof.base.dtypes import whole_bytes

TUPLE, OPAQUE, TOKEN, BUFFER = 13, 14, 17, 34
POINTER_BYTES = 8
_INT64_MIN = -(2**63)  # an unbounded dimension, or a tile that joins dimensions


class ElementType(NamedTuple):
    name: str
    bits: int = 0
    dtype: str | None = None


ELEMENT_TYPES = {
    0: ElementType("primitive_type_invalid"),
    1: ElementType("pred", 8, "bool"),
    2: ElementType("s8", 8, "int8"),
    3: ElementType("s16", 16, "int16"),
    4: ElementType("s32", 32, "int32"),
    5: ElementType("s64", 64, "int64"),
    6: ElementType("u8", 8, "uint8"),
    7: ElementType("u16", 16, "uint16"),
    8: ElementType("u32", 32, "uint32"),
    9: ElementType("u64", 64, "uint64"),
    10: ElementType("f16", 16, "float16"),
    11: ElementType("f32", 32, "float32"),
    12: ElementType("f64", 64, "float64"),
    OPAQUE: ElementType("opaque", 8 * POINTER_BYTES),
    15: ElementType("c64", 64, "complex64"),
    16: ElementType("bf16", 16, "bfloat16"),
    TOKEN: ElementType("token"),
    18: ElementType("c128", 128, "complex128"),
    19: ElementType("f8e5m2", 8, "float8_e5m2"),
    20: ElementType("f8e4m3fn", 8, "float8_e4m3fn"),
    21: ElementType("s4", 4, "int4"),
    22: ElementType("u4", 4, "uint4"),
    23: ElementType("f8e4m3b11fnuz", 8, "float8_e4m3b11fnuz"),
    24: ElementType("f8e5m2fnuz", 8, "float8_e5m2fnuz"),
    25: ElementType("f8e4m3fnuz", 8, "float8_e4m3fnuz"),
    26: ElementType("s2", 2, "int2"),
    27: ElementType("u2", 2, "uint2"),
    28: ElementType("f8e4m3", 8, "float8_e4m3"),
    29: ElementType("f8e3m4", 8, "float8_e3m4"),
    30: ElementType("s1", 1, "int1"),
    31: ElementType("u1", 1, "uint1"),
    32: ElementType("f4e2m1fn", 4, "float4_e2m1fn"),
    33: ElementType("f8e8m0fnu", 8, "float8_e8m0fnu"),
    35: ElementType("f6e3m2fn", 6, "float6_e3m2fn"),
    36: ElementType("f6e2m3fn", 6, "float6_e2m3fn"),
}


def element_type(number: int) -> ElementType:
    return ELEMENT_TYPES.get(number) or ElementType(f"type{number}")


def subshape(shape: Any, index: Sequence[int]) -> Any:
    for member in index:
        if 0 <= member < len(shape.tuple_shapes):
            shape = shape.tuple_shapes[member]
    return shape


def unpadded_bytes(shape: Any) -> int | None:
    """None for an element type newer than our table, or a dimension without a bound."""
    if shape.element_type == TUPLE:
        return POINTER_BYTES * len(shape.tuple_shapes)
    if shape.element_type == BUFFER and shape.tuple_shapes:
        return unpadded_bytes(shape.tuple_shapes[0])
    if shape.element_type not in ELEMENT_TYPES or any(extent < 0 for extent in shape.dimensions):
        return None
    # Narrow elements take a byte each unless the layout packs them.
    unpacked = 8 * whole_bytes(element_type(shape.element_type).bits)
    return whole_bytes(
        math.prod(shape.dimensions) * (shape.layout.element_size_in_bits or unpacked)
    )


def shape_text(shape: Any) -> str:
    """As XLA prints it, such as `bf16[77,301]{1,0:T(8,128)(2,1)S(1)}`."""
    if shape.element_type in (TUPLE, BUFFER):
        members = (
            f"{f'/*index={place}*/' if place and place % 5 == 0 else ''}{shape_text(member)}"
            for place, member in enumerate(shape.tuple_shapes)
        )
        return f"{'b' if shape.element_type == BUFFER else ''}({', '.join(members)})"
    dynamic = dict(enumerate(shape.is_dynamic_dimension))
    extents = (
        "?" if extent == _INT64_MIN else f"{'<=' if dynamic.get(place) else ''}{extent}"
        for place, extent in enumerate(shape.dimensions)
    )
    text = f"{element_type(shape.element_type).name}[{','.join(extents)}]"
    if not shape.HasField("layout") or shape.element_type in (OPAQUE, TOKEN):
        return text
    details = _layout_details(shape.layout)
    layout = _joined(shape.layout.minor_to_major) + (f":{details}" if details else "")
    return f"{text}{{{layout}}}" if layout or shape.dimensions else text


def _joined(numbers: Iterable[int]) -> str:
    return ",".join("*" if number == _INT64_MIN else str(number) for number in numbers)


def _layout_details(layout: Any) -> str:
    tiles = "".join(f"({_joined(tile.dimensions)})" for tile in layout.tiles)
    splits = "".join(f"({s.dimension}:{_joined(s.split_indices)})" for s in layout.split_configs)
    alignment = layout.tail_padding_alignment_in_elements
    index, pointer = layout.index_primitive_type, layout.pointer_primitive_type
    prefix = layout.dynamic_shape_metadata_prefix_bytes
    parts = (
        tiles and f"T{tiles}",
        alignment > 1 and f"L({alignment})",
        index and f"#({element_type(index).name})",
        pointer and f"*({element_type(pointer).name})",
        layout.element_size_in_bits and f"E({layout.element_size_in_bits})",
        layout.memory_space and f"S({layout.memory_space})",
        splits and f"SC{splits}",
        layout.HasField("physical_shape") and f"P({shape_text(layout.physical_shape)})",
        prefix > 0 and f"M({prefix})",
    )
    return "".join(part for part in parts if isinstance(part, str))
