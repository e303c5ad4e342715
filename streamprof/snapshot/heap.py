"""The heap view: XProf's memory-viewer result, in exact bytes."""

from msgspec import Struct

SMALL_BYTES = 16384  # objects under this size fold into one
FOLDED_ID = -1
WASTERS_KEPT = 100


class SourceLine(Struct, frozen=True):
    file: str
    line: int
    stack: str = ""  # one place a line, innermost first


class HeapObject(Struct, omit_defaults=True):
    """A buffer or tensor. `name` has the shape index, if there is one."""

    id: int
    label: str
    size: int
    unpadded: int
    name: str = ""
    shape: str = ""
    op_name: str = ""
    group: str = ""
    opcode: str = ""
    source: SourceLine | None = None

    @property
    def padding(self) -> int:
        return 0 if self.id == FOLDED_ID else max(self.size - self.unpadded, 0)


class AssignedBuffer(Struct):
    id: int
    size: int
    shape: str
    instruction: str
    shape_index: tuple[int, ...]


class IndefiniteAllocation(Struct):
    """Memory that is held for the whole program: a parameter, a constant or an output."""

    index: int
    size: int
    attributes: list[str]
    buffers: list[AssignedBuffer]


class Block(Struct):
    """A temporary buffer's place in its allocation, from one program point to another."""

    buffer: HeapObject
    offset: int
    start: int
    end: int


class HeapView(Struct, kw_only=True):
    """One memory space of a compiled module, or one device of a trace.

    `sizes[i]` is the level before program point `i`, so the peak is `sizes[peak_position + 1]`.
    """

    name: str
    device: str
    compiled: bool = False
    entry_computation: str = ""

    sizes: list[int] = []
    unpadded_sizes: list[int] = []
    point_names: list[str] = []
    events_per_point: int = 1  # above 1, each level is the highest of that many

    peak_bytes: int = 0
    peak_unpadded_bytes: int = 0
    peak_position: int = 0
    peak_moment: str = ""  # on the trace's own clock, in words
    objects: list[HeapObject] = []  # at the peak, oldest first; the folded one is last
    spans: dict[int, tuple[int, int]] = {}  # by id: the points of birth and of release
    wasters: list[HeapObject] = []  # those with the most padding, worst first

    parameter_bytes: int = 0
    non_reusable_bytes: int = 0
    maybe_live_out_bytes: int = 0
    allocated_bytes: int = 0
    indefinite_bytes: int = 0
    indefinite: list[IndefiniteAllocation] = []
    scoped_vmem_bytes: int = 0
    scoped_vmem_instruction: str = ""
    blocks: list[Block] = []
    notes: list[str] = []

    def size_order(self) -> list[int]:
        """Places in `objects`, largest first; of equal sizes, the oldest."""
        return sorted(range(len(self.objects)), key=lambda place: -self.objects[place].size)


def fold_small(objects: list[HeapObject]) -> list[HeapObject]:
    kept = [held for held in objects if held.size >= SMALL_BYTES]
    rest = sum(held.size for held in objects if held.size < SMALL_BYTES)
    return (
        [*kept, HeapObject(FOLDED_ID, f"small (<{SMALL_BYTES} bytes)", rest, 0)] if rest else kept
    )


def worst_padded(objects: list[HeapObject]) -> list[HeapObject]:
    padded = [held for held in objects if held.padding]
    return sorted(padded, key=lambda held: -held.padding)[:WASTERS_KEPT]
