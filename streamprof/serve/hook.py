"""Runs the user's command for each alert, without holding up the tail."""

import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from streamprof.base.files import dump_json
from streamprof.pipeline.follow.alerts import Alert

AT_ONCE = 4
TIMEOUT_SECONDS = 600
_STANDARD_ERROR = 2


def _run(command: str, facts: bytes, warn: Callable[[str], None]) -> None:
    """The shell sees only the user's own words. Standard output stays ours."""
    try:
        done = subprocess.run(
            command, shell=True, input=facts, stdout=_STANDARD_ERROR, timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        warn(f"warning: the --exec command was stopped after {TIMEOUT_SECONDS} s")
    except OSError as error:
        warn(f"warning: the --exec command could not start: {error}")
    else:
        if done.returncode:
            warn(f"warning: the --exec command exited with status {done.returncode}")


@contextmanager
def hook(command: str, warn: Callable[[str], None]) -> Iterator[Callable[[Alert], object]]:
    """At its end, it waits for the commands that are still to finish."""
    with ThreadPoolExecutor(AT_ONCE) as pool:
        yield lambda alert: pool.submit(_run, command, dump_json(alert) + b"\n", warn)
