"""CSV in which names stay text in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Sequence

from streamprof.base.text import printable


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def csv_text(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Numbers stay numbers, and None is an empty cell."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    for row in (headers, *rows):
        writer.writerow(map(_cell, row))
    return output.getvalue()
