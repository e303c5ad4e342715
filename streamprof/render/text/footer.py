"""A view in a terminal's last rows, above which another process's output scrolls as usual."""

import os
import sys

from rich.console import Console
from rich.live import Live

MAX_ROWS = 14
_MIN_TERMINAL_ROWS = 10
_SAVE_CURSOR, _RESTORE_CURSOR, _DOWN_OR_SCROLL = "\x1b7", "\x1b8", "\x1bD"


class Footer(Live):
    """Each change is one write that puts the cursor back, so the other process never notices."""

    def __init__(self) -> None:
        super().__init__(console=Console(stderr=True), auto_refresh=False)
        self._size: os.terminal_size | None = None
        self._rows = 0

    @staticmethod
    def fits() -> bool:
        if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
            return False
        return os.get_terminal_size(2).lines >= _MIN_TERMINAL_ROWS

    def refresh(self) -> None:
        size = os.get_terminal_size(2)
        codes = "" if size == self._size else self._make_room(size)
        self.console.width = size.columns
        with self.console.capture() as captured:
            self.console.rule(style="dim")
            self.console.print(self.get_renderable())
        lines = captured.get().splitlines() + [""] * self._rows
        top = size.lines - self._rows + 1
        drawn = "".join(f"\x1b[{top + row};1H\x1b[2K{lines[row]}" for row in range(self._rows))
        _write(f"{codes}{_SAVE_CURSOR}{drawn}{_RESTORE_CURSOR}")

    def remove(self) -> None:
        if self._size is not None:
            top = self._size.lines - self._rows + 1
            _write(f"{_SAVE_CURSOR}\x1b[r\x1b[{top};1H\x1b[J{_RESTORE_CURSOR}")

    def _make_room(self, size: os.terminal_size) -> str:
        """Scrolls the output up if it must, and confines it to the rows above ours."""
        self._size, self._rows = size, max(1, min(MAX_ROWS, size.lines // 2))
        whole_screen = f"{_SAVE_CURSOR}\x1b[r{_RESTORE_CURSOR}\x1b[J"
        scroll = f"{_DOWN_OR_SCROLL * self._rows}\x1b[{self._rows}A"
        confine = f"{_SAVE_CURSOR}\x1b[1;{size.lines - self._rows}r{_RESTORE_CURSOR}"
        return whole_screen + scroll + confine


def _write(text: str) -> None:
    os.write(2, text.encode(sys.stderr.encoding, "replace"))
