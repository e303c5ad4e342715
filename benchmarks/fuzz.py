"""The long form of tests/readers/test_fuzz.py: python fuzz.py [SECONDS FOR EACH FILE] [PATTERN].

It runs more commands, under a cap on memory, and keeps each file that fails or takes over 10 s.
"""

import re
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.readers.fuzzing import SEEDS, content_of, try_once

CAP, SLOW_SECONDS = 2**30, 10


def too_slow(*_):
    raise AssertionError(f"it took over {SLOW_SECONDS} s")


signal.signal(signal.SIGPROF, too_slow)
resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
seconds = float(sys.argv[1]) if sys.argv[1:] else 20
folder = Path(tempfile.mkdtemp(prefix="streamprof-fuzz-"))
path, page = folder / "damaged", folder / "report.html"
commands = [("replay", "--json"), ("diagnose", "--capacity", "1MiB"), ("report", "-o", page)]
tried, failures = 0, {}
for seed in (seed for seed in SEEDS if re.search("".join(sys.argv[2:]), seed)):
    content, end = content_of(seed), time.process_time() + seconds
    for number in count(100):
        if time.process_time() > end:
            break
        tried += 1
        try:
            signal.setitimer(signal.ITIMER_PROF, SLOW_SECONDS)
            try_once(path, content, number, commands)
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            if failures.setdefault((seed, where.filename, where.lineno), number) == number:
                kept = shutil.copy(path, folder / f"{Path(seed).name}.{number}")
                print(f"{kept}: {error!r:.300} at {where.filename}:{where.lineno}", flush=True)
signal.setitimer(signal.ITIMER_PROF, 0)
print(f"{tried:,} damaged files, {len(failures)} kinds of failure")
sys.exit(bool(failures))
