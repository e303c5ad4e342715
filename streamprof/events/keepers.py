"""What the recorder has found to keep tensors alive."""

from streamprof.events.base import Remark, Size


class Keeper(Remark, tag="keeper"):
    """A path of references holds these live tensors, and more like them in every step."""

    keeper: str  # such as logger.history['loss']
    ids: tuple[int, ...]  # at least one from each site whose tensors it holds
    # container, graph, view, cycle, cache, hook, exception, closure or default; the surest first
    kinds: tuple[str, ...] = ()
    stored_at: str | None = None  # such as train.py:41
    stored_in: str | None = None  # the function of that line
    bytes_per_step: Size | None = None  # from a writer that records only some steps
