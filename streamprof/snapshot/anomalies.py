"""Counts repairs, and keeps the notes that go with the figures."""

from collections import Counter

from streamprof.base.text import OTHER, shorten
from streamprof.events import Anomaly, Note
from streamprof.snapshot import Snapshot

MAX_KINDS = 100
MAX_TEXT = 1000
SAMPLED = "only sampled steps were recorded in full, so figures about tensors may be too low"


class Anomalies:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_text: dict[str, str] = {}
        self._notes: dict[str, None] = {}
        self.complete = True

    def on_anomaly(self, event: Anomaly) -> None:
        name = event.name if event.name in self._counts or len(self._counts) < MAX_KINDS else OTHER
        self._counts[name] += event.count
        self._first_text.setdefault(name, shorten(event.text, MAX_TEXT))
        self.complete &= not event.incomplete

    def on_note(self, event: Note) -> None:
        self.note(event.text)

    def repaired(self, name: str, text: str, *, incomplete: bool = False) -> None:
        self.on_anomaly(Anomaly(name, text, incomplete=incomplete))

    def note(self, text: str) -> None:
        """Says `text` once, however often it applies."""
        full = len(self._notes) >= MAX_KINDS and text not in self._notes
        self._notes["Further notes were left out." if full else shorten(text, MAX_TEXT)] = None

    def report(self, snapshot: Snapshot) -> None:
        snapshot.complete = self.complete
        snapshot.anomalies = dict(self._counts)
        snapshot.warnings = [
            f"{name} ({count:,}): {self._first_text[name]}".removesuffix(": ")
            for name, count in self._counts.items()
        ]
        snapshot.notes += self._notes
