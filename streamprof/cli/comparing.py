"""What the commands that read two inputs share."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import typer

from streamprof.cli import common
from streamprof.snapshot import Snapshot
from streamprof.snapshot.anomalies import SAMPLED

Inputs = Sequence[tuple[str, Snapshot]]  # each with the name that the user gave


def one_standard_input(*files: str | None) -> None:
    if files.count("-") > 1:
        raise typer.BadParameter("only one of the inputs can be standard input")


def repairs(inputs: Inputs) -> dict[str, Any]:
    """As `common.repairs`, for all the inputs together. The events are the first one's."""
    anomalies: Counter[str] = Counter()
    for _, snapshot in inputs:
        anomalies.update(snapshot.anomalies)
    return {
        "events": inputs[0][1].events,
        "complete": all(run.complete for _, run in inputs),
        "anomalies": dict(anomalies),
        "sampled": any(run.sampled for _, run in inputs),
    }


def warn_of_repairs(inputs: Inputs, cautions: Sequence[str], strict: bool) -> None:
    """As `common.warn_of_repairs`, naming the input of each."""
    warnings = [f"{file}: {warning}" for file, run in inputs for warning in run.warnings]
    warnings += [f"{file}: {SAMPLED}" for file, run in inputs if run.sampled]
    repaired = any(run.anomalies for _, run in inputs)
    common.warn([*warnings, *cautions], repaired=repaired, strict=strict)
