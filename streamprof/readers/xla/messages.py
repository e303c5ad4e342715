"""The fields that we read of XLA's `HloProto` and of the profiler's `XSpace`."""

from functools import cache
from typing import Any

from streamprof.base.errors import InputError

MAX_MESSAGE_BYTES = 2**31 - 1  # protobuf's own limit
VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"  # as a pattern, to recognise a file by its first bytes

FIELDS = {
    "HloProto": ["Module hlo_module = 1", "BufferAssignment buffer_assignment = 3"],
    "Module": [
        "string name = 1",
        "string entry_computation_name = 2",
        "repeated Computation computations = 3",
        "Schedule schedule = 7",
        "StackFrameIndex stack_frame_index = 17",
        "repeated bytes payloads = 22",
    ],
    "Schedule": ["map<int64, Sequence> sequences = 1"],
    "Sequence": ["repeated int64 instruction_ids = 1"],
    "Computation": [
        "string name = 1",
        "repeated Instruction instructions = 2",
        "int64 id = 5",
        "int64 root_id = 6",
    ],
    "Instruction": [
        "string name = 1",
        "string opcode = 2",
        "Shape shape = 3",
        "OpMetadata metadata = 7",
        "int64 parameter_number = 9",
        "int64 tuple_index = 13",
        "int64 id = 35",
        "repeated int64 operand_ids = 36",
        "repeated int64 called_computation_ids = 38",
        "bytes backend_config = 43",
        "Payload backend_config_payload = 99",
    ],
    "Payload": ["oneof source: bytes value = 1", "oneof source: int64 index = 2"],
    "OpMetadata": [
        "string op_name = 2",
        "string source_file = 3",
        "int32 source_line = 4",
        "int32 stack_frame_id = 15",
    ],
    "StackFrameIndex": [
        "repeated string file_names = 1",
        "repeated string function_names = 2",
        "repeated FileLocation file_locations = 3",
        "repeated StackFrame stack_frames = 4",
    ],
    "FileLocation": [
        "int32 file_name_id = 1",
        "int32 function_name_id = 2",
        "int32 line = 3",
        "int32 column = 4",
    ],
    "StackFrame": ["int32 file_location_id = 1", "int32 parent_frame_id = 2"],
    "Shape": [
        "int32 element_type = 2",
        "repeated int64 dimensions = 3",
        "repeated Shape tuple_shapes = 4",
        "Layout layout = 5",
        "repeated bool is_dynamic_dimension = 6",
    ],
    "Layout": [
        "repeated int64 minor_to_major = 1",
        "repeated Tile tiles = 6",
        "int64 element_size_in_bits = 7",
        "int64 memory_space = 8",
        "Shape physical_shape = 10",
        "int32 index_primitive_type = 11",
        "int32 pointer_primitive_type = 12",
        "int64 dynamic_shape_metadata_prefix_bytes = 15",
        "int64 tail_padding_alignment_in_elements = 16",
        "repeated SplitConfig split_configs = 17",
    ],
    "Tile": ["repeated int64 dimensions = 1"],
    "SplitConfig": ["int64 dimension = 1", "repeated int64 split_indices = 2"],
    "BufferAssignment": [
        "repeated LogicalBuffer logical_buffers = 1",
        "repeated BufferAllocation buffer_allocations = 3",
        "repeated HeapTrace heap_simulator_traces = 4",
    ],
    "LogicalBuffer": [
        "int64 id = 1",
        "int64 size = 2",
        "Location defined_at = 3",
        "int64 color = 4",
    ],
    "Location": [
        "string instruction_name = 2",
        "repeated int64 shape_index = 3",
        "int64 instruction_id = 4",
    ],
    "BufferAllocation": [
        "int64 index = 1",
        "int64 size = 2",
        "bool is_thread_local = 3",
        "bool is_entry_computation_parameter = 5",
        "bool maybe_live_out = 7",
        "int64 color = 8",
        "repeated Assigned assigned = 9",
        "bool is_tuple = 11",
        "bool is_constant = 12",
    ],
    "Assigned": ["int64 logical_buffer_id = 1", "int64 offset = 2", "int64 size = 3"],
    "HeapTrace": ["repeated HeapEvent events = 1"],
    "HeapEvent": [
        "int32 kind = 1",
        "int64 buffer_id = 2",
        "string instruction_name = 4",
        "int64 share_with_canonical_id = 5",
    ],
    # Planes and lines stay bytes until they are wanted, since device planes are most of a capture.
    "XSpace": ["repeated bytes planes = 1"],
    "XPlane": [
        "string name = 2",
        "repeated bytes lines = 3",
        "map<int64, XEventMetadata> event_metadata = 4",
        "map<int64, XStatMetadata> stat_metadata = 5",
    ],
    "XLine": ["int64 id = 1", "int64 timestamp_ns = 3", "repeated XEvent events = 4"],
    "XEvent": ["int64 metadata_id = 1", "int64 offset_ps = 2", "repeated XStat stats = 4"],
    "XEventMetadata": ["string name = 2", "repeated XStat stats = 5"],
    "XStatMetadata": ["string name = 2"],
    "XStat": [
        "int64 metadata_id = 1",
        "oneof value: double double_value = 2",
        "oneof value: uint64 uint64_value = 3",
        "oneof value: int64 int64_value = 4",
        "oneof value: string str_value = 5",
        "oneof value: bytes bytes_value = 6",
        "oneof value: uint64 ref_value = 7",
    ],
}


@cache
def classes() -> dict[str, Any]:
    from streamprof.base.protos import message_classes

    return message_classes("xla", FIELDS)


def parse(kind: str, content: bytes, name: str) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return classes()[kind].FromString(content)
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        what = "XLA capture" if kind.startswith("X") else "XLA module"
        raise InputError(
            f"{name} is a cut or damaged {what}, or another kind of protobuf; "
            "copy the whole file again, or make it again"
        ) from error


def parse_if_whole(kind: str, head: bytes) -> Any:
    """The message, or None. It recognises a small file whose fields are in an unusual order."""
    if b"\x12" not in head[:4096]:  # the tag of a field 2, which no text has
        return None
    try:
        return parse(kind, head, "")
    except InputError:
        return None
