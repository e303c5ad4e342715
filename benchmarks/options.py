"""Each option's estimated peak against a real rerun with that change. It needs the dev extra."""

import sys
import tempfile
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from inputs.more_models import MORE

from tests.predict.reruns import JOBS, errors, recorded

TARGET = 0.05
SHARES = (0.4, 0.25, 0.18)  # of the peak, as capacities that call for several changes


def singles(log, jobs):
    for name, (build, *batches) in jobs.items():
        for batch in batches:
            for change, error in errors(log, build, batch).items():
                yield change, error, f"{name}, batch {batch}"


def sets(log, jobs):
    for name, (build, batch, _) in jobs.items():
        peak = recorded(log, build, batch).peak.bytes
        for share in SHARES:
            fitting = errors(log, build, batch, int(share * peak), lambda each: each.recommended)
            for change, error in fitting.items():
                yield "the set that fits", error, f"{name}, {change}"


def table(title, rows):
    """Says whether all are within the target."""
    by_change = defaultdict(list)
    for change, error, where in rows:
        by_change[change].append((abs(error), error, where))
    print(title)
    for change, found in sorted(by_change.items()):
        _, error, where = max(found)
        print(f"  {change:22} {len(found):3} reruns, worst {error:+.1%} ({where})", flush=True)
    return all(max(found)[0] <= TARGET for found in by_change.values())


with tempfile.TemporaryDirectory() as folder:
    log = Path(folder) / "run.jsonl"
    is_met = table("The first models", [*singles(log, JOBS), *sets(log, JOBS)])
    table("Further models", singles(log, MORE))
sys.exit(not is_met)
