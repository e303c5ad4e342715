"""Finds the one trace in a zip archive, such as `torch.save` writes."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO

from streamprof.base.errors import ForeignError, InputError
from streamprof.base.text import shorten
from streamprof.readers.io.decoding import BLOCK_BYTES

_COMPANIONS = (".md", ".txt", ".py", ".yaml", ".yml", ".sh", ".png", ".toml", ".cfg")
# `RuntimeError` is for an encrypted member or an unknown compression.
_FAILURES = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    RuntimeError,
    EOFError,
    OSError,
    ValueError,
)


def member_blocks(file: IO[bytes], name: str) -> Iterator[bytes]:
    try:
        with zipfile.ZipFile(file) as archive, archive.open(_chosen(archive, name)) as member:
            yield from iter(lambda: member.read(BLOCK_BYTES), b"")
    except _FAILURES as error:
        raise InputError(
            f"{name} is a zip archive that is cut, damaged or encrypted "
            f"({shorten(str(error), 100)}); copy it again, or unpack it yourself"
        ) from None


def _chosen(archive: zipfile.ZipFile, name: str) -> str:
    paths = {each: PurePosixPath(each) for each in archive.namelist() if not each.endswith("/")}
    # macOS adds a hidden twin for each file.
    files = [each for each, path in paths.items() if not path.name.startswith(".")]
    saved = [each for each in files if paths[each].name == "data.pkl"]
    found = saved or [each for each in files if paths[each].suffix not in _COMPANIONS] or files
    if len(found) != 1:
        raise ForeignError(
            f"{name} is a zip archive of {len(found):,} files ({shorten(', '.join(found), 200)}); "
            "unpack it, and give one of them or their folder"
        )
    return found[0]
