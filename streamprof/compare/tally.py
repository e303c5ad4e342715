"""What was repaired or left out, over many files."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from streamprof.base.errors import InputError
from streamprof.base.text import shorten
from streamprof.base.units import plural
from streamprof.compare.digest import Unreadable
from streamprof.snapshot.anomalies import SAMPLED


class Repairs(Protocol):
    complete: bool
    anomalies: dict[str, int]
    warnings: list[str]
    sampled: bool


class Tally(Struct, kw_only=True):
    """The base of a result that is made of many files."""

    complete: bool = True
    anomalies: dict[str, int] = {}
    warnings: list[str] = []
    notes: list[str] = []
    unreadable: list[Unreadable] = []

    def _add(self, name: str, count: int = 1) -> None:
        self.anomalies[name] = self.anomalies.get(name, 0) + count

    def count(self, file: str, repairs: Repairs) -> None:
        """Adds one file's repairs."""
        self.complete &= repairs.complete
        for name, count in repairs.anomalies.items():
            self._add(name, count)
        texts = [*repairs.warnings, SAMPLED] if repairs.sampled else repairs.warnings
        self.warnings += [f"{file}: {text}" if file else text for text in texts]

    def guessed(self, name: str, count: int, text: str) -> None:
        if count:
            self._add(name, count)
            self.warnings.append(f"{name} ({count:,}): {text}")

    def skip(self, files: Sequence[Unreadable], *, read_any: bool) -> None:
        """Stray files get only a note, unless there is nothing else."""
        strays = [file.file for file in files if file.stray and read_any]
        if strays:
            listed = shorten(", ".join(strays), 200)
            self.notes.append(f"Passed over {plural(len(strays), 'other file')}: {listed}")
        for file in files:
            if not (file.stray and read_any):
                self.complete = False
                self._add("unreadable_file")
                self.unreadable.append(file)
                self.warnings.append(f"skipped: {file.error}")

    def nothing_read(self, where: object) -> InputError:
        if not self.unreadable:
            return InputError(f"{where} holds no trace; give the folder that the job wrote to")
        first, *others = self.unreadable
        more = f" ({plural(len(others), 'other file')} could not be read either)" if others else ""
        return InputError(f"{first.error}{more}")
