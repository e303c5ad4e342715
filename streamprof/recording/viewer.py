"""The process that shows a log while `streamprof run --live` writes it."""

import subprocess
import sys
from pathlib import Path


class Viewer:
    def __init__(self, log: Path) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", "streamprof", "tail", log], stdout=2
        )

    def close(self) -> None:
        self._process.wait()
