"""Any number of rows on standard output, a few thousand at a time."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from streamprof.base.errors import StreamprofError
from streamprof.base.files import atomic_output
from streamprof.render.text.csv import csv_text

Rows = Iterator[Sequence[Any]]

_ENCODER = msgspec.json.Encoder(enc_hook=str, decimal_format="number")


def _batches(rows: Rows) -> Iterator[list[Sequence[Any]]]:
    return iter(lambda: list(islice(rows, 4096)), [])


def write_csv(names: Sequence[str], rows: Rows) -> None:
    with atomic_output(Path("-")) as output:
        output.write(csv_text(names, ()).encode())
        for first, *others in _batches(rows):
            output.write(csv_text(first, others).encode())


def write_json(about: dict[str, Any], names: Sequence[str], rows: Rows) -> None:
    """One object: the keys of `about`, and `rows`."""
    if len(set(names)) < len(names):
        raise StreamprofError("two columns of the query have the same name; rename one with AS")
    with atomic_output(Path("-")) as output:
        output.write(_ENCODER.encode({**about, "rows": []}).removesuffix(b"]}"))
        for number, batch in enumerate(_batches(rows)):
            objects = _ENCODER.encode([dict(zip(names, row, strict=True)) for row in batch])
            output.write(b"," * bool(number) + objects[1:-1])
        output.write(b"]}\n")
