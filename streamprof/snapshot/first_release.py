"""Release 0.1.0 saved some facts only as sentences. Reading them turns them into data."""

from streamprof.snapshot.findings import Check, Finding

_KINDS = {"Leaks": "leak", "Held too long": "held_too_long", "Fragmentation": "fragmentation"}


def checks_of(unchecked: list[str]) -> list[Check]:
    checks = []
    for line in unchecked:
        topic, _, gap = line.partition(": ")
        kind = _KINDS.get(topic, "oom")
        checks.append(Check(kind, topic, "partial" if "no step marks" in gap else "none", gap))
    return checks


def add_causes(findings: list[Finding]) -> None:
    for finding in findings:
        if finding.kind == "leak" and "torch.cat" in finding.advice:
            finding.cause = "replaced"
