"""Each option's estimated peak against a real rerun with that change. It needs the dev extra."""

import sys
import tempfile
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.predict.reruns import JOBS, errors, recorded

TARGET = 0.05
SHARES = (0.4, 0.25, 0.18)  # of the peak, as capacities that call for several changes

found = defaultdict(list)
with tempfile.TemporaryDirectory() as folder:
    log = Path(folder) / "run.jsonl"
    for name, (build, *batches) in JOBS.items():
        for batch in batches:
            for change, error in errors(log, name, batch).items():
                found[change].append((error, f"{name}, batch {batch}"))
        peak = recorded(log, build, batches[0]).peak.bytes
        for share in SHARES:
            fitting = errors(log, name, batches[0], int(share * peak), lambda o: o.recommended)
            found["the set that fits"] += [
                (e, f"{name}, {change}") for change, e in fitting.items()
            ]

worst = {change: max(rows, key=lambda row: abs(row[0])) for change, rows in found.items()}
for change, (error, where) in worst.items():
    print(f"{change:22} {len(found[change]):3} reruns, worst {error:+.1%} ({where})")
sys.exit(any(abs(error) > TARGET for error, _ in worst.values()))
