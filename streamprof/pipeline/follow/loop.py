"""The loop of `tail`: read what is new, and publish snapshots as they fall due."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

POLL_SECONDS = 0.1


class Followed(Protocol):
    @property
    def ended(self) -> bool: ...
    def poll(self) -> bool: ...
    def stop(self) -> None: ...
    def finish(self) -> None: ...


@contextmanager
def _stopped_by_signals(stop: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(number, lambda *_: stop()) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)


def run_tail(
    followed: Followed,
    publish: Callable[[], None],
    publish_final: Callable[[], None],
    interval: float,
    idle_timeout: float | None,
) -> None:
    """Publishes at most once in `interval` seconds, and only when there is news."""
    with _stopped_by_signals(followed.stop):
        last_news = time.monotonic()
        due, unpublished = last_news + min(interval, 1.0), False
        while not followed.ended:
            news = followed.poll()
            now = time.monotonic()
            if news:
                last_news, unpublished = now, True
            elif now - last_news >= (math.inf if idle_timeout is None else idle_timeout):
                followed.finish()
            if followed.ended:
                break
            if unpublished and now >= due:
                publish()
                # However slow a snapshot is, reading gets at least half of the time.
                due, unpublished = now + max(interval, 2 * (time.monotonic() - now)), False
            elif not news:
                time.sleep(min(POLL_SECONDS, due - now) if unpublished else POLL_SECONDS)
        publish_final()
