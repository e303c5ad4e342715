"""What to change."""

from msgspec import Struct


class Finding(Struct):
    """One cause, with its evidence, the bytes at stake and one thing to try."""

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
