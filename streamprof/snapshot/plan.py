"""A compiler's memory plan, node by node."""

from typing import Literal

from msgspec import Struct

# "unknown" is an intermediate result in a log that prints no groups.
Storage = Literal["variable", "external", "group", "sparse", "unknown"]


class Entry(Struct):
    """A tensor of the graph. A sparse one has its dense size."""

    id: int
    shape: str | None = None
    bytes: int | None = None
    storage: Storage = "unknown"
    group: int | None = None
    offset: int | None = None  # within its group
    storage_type: str | None = None  # MXNet's "default", "csr" or "row_sparse"


class Node(Struct):
    """An operator, or a variable."""

    id: int
    op: str
    name: str | None = None
    inputs: list[Entry] = []
    outputs: list[Entry] = []
    in_place: list[tuple[int, int]] = []  # an input's id, and that of the output in its memory
    dispatch_mode: str | None = None
    fallback: bool = False  # it runs on dense copies of its sparse arrays
    live_bytes: int | None = None


class PlanGroup(Struct):
    """A planned buffer, and the ids of the entries that share it."""

    id: int
    bytes: int
    counted_bytes: int  # its part of the plan's total
    entries: list[int]
    kind: str | None = None


class Plan(Struct, kw_only=True):
    """The totals are None where the input has no groups, and the peak where it has no sizes."""

    name: str
    first_line: int | None = None
    same_as: str | None = None  # an equal, earlier plan, which has the nodes and groups
    total_mb: int | None = None
    total_bytes: int | None = None
    true_bytes: int | None = None
    peak_bytes: int | None = None
    peak_node: int | None = None
    peak_by_storage: dict[str, int] = {}
    nodes: list[Node] = []
    groups: list[PlanGroup] = []
    notes: list[str] = []


class Plans(Struct):
    """`storage_listings` holds the storage types of graphs whose plan was not logged."""

    source: Literal["mxnet", "xla"]
    plans: list[Plan] = []
    storage_listings: list[Plan] = []
