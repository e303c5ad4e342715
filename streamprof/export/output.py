"""The file that an export goes to."""

import gzip
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from streamprof.base.files import atomic_output, zstd_module


@contextmanager
def compressed_output(path: Path) -> Iterator[IO[bytes]]:
    """Written whole or not at all, and compressed if its name ends in `.gz` or `.zst`."""
    with atomic_output(path) as file:
        if path.suffix == ".gz":
            with gzip.GzipFile("", "wb", 6, file) as packed:
                yield cast("IO[bytes]", packed)
        elif path.suffix == ".zst":
            with zstd_module().ZstdFile(file, "wb") as packed:
                yield packed
        else:
            yield file
