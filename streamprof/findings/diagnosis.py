"""What all findings share: their order, the making of their words, and a second opinion."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import ClassVar, NamedTuple

from streamprof.findings import FINDINGS
from streamprof.ledger.handler import Handler
from streamprof.snapshot import Snapshot
from streamprof.snapshot.findings import Finding


class Message(NamedTuple):
    title: str
    evidence: list[str]
    advice: str


Wording = Callable[[Finding, Snapshot], Message]
_WORDINGS: dict[str, Wording] = {}


def wording(kind: str) -> Callable[[Wording], Wording]:
    """Marks the function that puts findings of that kind into words."""
    return lambda function: _WORDINGS.setdefault(kind, function)


class Rule(Handler):
    """Reads nothing but the snapshot, so it can judge a saved one anew for another capacity."""

    kinds: ClassVar[tuple[str, ...]] = ()  # of the findings and checks that it makes


class Conclusion(Rule):
    """Comes last, when the data is final."""

    def report(self, snapshot: Snapshot) -> None:
        snapshot.findings.sort(key=lambda finding: -_at_stake(finding, snapshot))
        if snapshot.is_message:  # it can answer no other question
            snapshot.findings = [each for each in snapshot.findings if each.kind == "oom"]
            snapshot.checks = [check for check in snapshot.checks if check.kind == "oom"]
        snapshot.checks.sort(key=lambda check: check.topic)
        for finding in snapshot.findings:
            # One without a moment was saved by a release that kept only the words.
            if finding.t is not None and finding.kind in _WORDINGS:
                words = _WORDINGS[finding.kind](finding, snapshot)
                finding.title, finding.evidence, finding.advice = words
        snapshot.unchecked = [str(check) for check in snapshot.checks if check.gap]


def _at_stake(finding: Finding, snapshot: Snapshot) -> int:
    """A small excess over the capacity may come with the fix that saves the most."""
    if finding.kind != "over_capacity" or not (finding.options and finding.options[0].why):
        return finding.bytes
    leaks = (f for f in snapshot.findings if (f.kind, f.device) == ("leak", finding.device))
    saving = snapshot.devices[finding.device].peak.bytes - finding.options[0].peak_after
    return finding.bytes if any(leaks) else max(finding.bytes, saving)


def with_capacity(snapshot: Snapshot, capacity: int) -> None:
    """Redoes the verdicts and forecasts of a saved snapshot for a device of that size."""
    snapshot.given_capacity = capacity
    rules = [each for each in map(resolve_name, FINDINGS) if issubclass(each, Rule)]
    redone = {kind for rule in rules for kind in rule.kinds}
    snapshot.findings = [finding for finding in snapshot.findings if finding.kind not in redone]
    snapshot.checks = [check for check in snapshot.checks if check.kind not in redone]
    for rule in rules:
        rule().report(snapshot)
