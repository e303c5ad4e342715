"""What to change."""

from msgspec import Struct


class Finding(Struct):
    """One cause, with its evidence, the bytes at stake and one thing to try.

    `kind` is "leak", "oom", "held_too_long", "padding" or "fragmentation".
    """

    kind: str
    device: str
    bytes: int
    title: str
    evidence: list[str]
    advice: str
    scope: str | None = None
    line: str | None = None
    bytes_per_step: int | None = None
    steps_to_oom: int | None = None
    steps_inferred: bool = False  # the input has no step marks
    verdict: str | None = None  # why a request failed
    peak_after: int | None = None  # the peak once tensors are freed after their last use
