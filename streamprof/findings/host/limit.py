"""A job that ended, or whose log stops, at the limit on the host's memory."""

from streamprof.findings.diagnosis import Rule
from streamprof.snapshot import Snapshot
from streamprof.snapshot.findings import Finding

AT_LIMIT = "host_limit"


class HostLimit(Rule):
    kinds = ("oom",)

    def report(self, snapshot: Snapshot) -> None:
        host = snapshot.host
        if host is None or snapshot.has_succeeded:
            return
        has_ended = snapshot.session is not None and snapshot.session.status == "failure"
        # A program that could still write its end has failed for a reason of its own.
        is_killed = host.kills or (host.at_limit and not has_ended)
        if is_killed and not any(each.verdict == "host_memory" for each in snapshot.findings):
            finding = Finding("oom", "cpu", host.peak_bytes, t=snapshot.t, cause=AT_LIMIT)
            finding.verdict, finding.rank = "host_memory", snapshot.rank
            finding.figures = {"limit": host.limit_bytes or 0, "resident": host.bytes}
            snapshot.findings.append(finding)
