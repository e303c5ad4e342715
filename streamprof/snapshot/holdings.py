"""Who holds memory at one moment."""

from msgspec import Struct

# The tables of `Holdings`: the field, its title, and the word for its empty key.
ATTRIBUTIONS = (
    ("by_scope", "scope", "(no scope)"),
    ("by_line", "source line", "(no stack)"),
    ("by_category", "category", "(no category)"),
    ("by_name", "name", "(unnamed)"),
)


class TensorInfo(Struct, omit_defaults=True):
    """One tensor. `t` is when it was produced."""

    id: int
    name: str
    size: int
    scope: str
    t: int = -1
    category: str | None = None
    addr: int | None = None
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    unpadded: int | None = None
    op: str | None = None
    stack: int | None = None
    step: int | None = None
    preexisting: bool = False


class Group(Struct, omit_defaults=True):
    """Tensors that agree in scope, name, category and stack."""

    bytes: int
    count: int
    scope: str
    name: str
    category: str = ""
    line: str = ""
    stack: int | None = None


class Holdings(Struct):
    """A set of live tensors. Each `by_` table and `groups` adds up to `bytes`, largest first."""

    bytes: int = 0
    count: int = 0
    preexisting_bytes: int = 0
    padding_bytes: int = 0
    by_scope: dict[str, int] = {}
    by_name: dict[str, int] = {}
    by_category: dict[str, int] = {}
    by_line: dict[str, int] = {}
    groups: list[Group] = []
    tensors: list[TensorInfo] = []


class Peak(Holdings):
    """The first moment with the most live bytes. `scope` and `step` say where it happened."""

    t: int = 0
    scope: str = ""
    step: int | None = None
    phase: str = ""
    within_line: dict[str, int] = {}  # the parts of the first row of `by_line`, if that holds most


class PhasePeak(Struct, omit_defaults=True):
    """The most live bytes in one phase of any step. The phase "" is all that lies between."""

    phase: str
    bytes: int
    t: int
    step: int | None
    scope: str
    by_category: dict[str, int]
    levels: list[int] = []  # after each birth of the pass in which it peaked; only for a sweep


class ScopePeak(Struct):
    """The tensors that one scope produced: the most bytes that they held at once, and now."""

    scope: str
    peak_bytes: int
    live_bytes: int
