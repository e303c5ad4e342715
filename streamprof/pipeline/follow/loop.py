"""The loop of `tail`: read what is new, and publish snapshots as they fall due."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

POLL_SECONDS = 0.1
TICK_SECONDS = 1.0


class Followed(Protocol):
    @property
    def ended(self) -> bool: ...
    @property
    def is_behind(self) -> bool: ...
    def edition(self) -> object: ...
    def poll(self) -> bool: ...
    def stop(self) -> None: ...
    def finish(self) -> None: ...


@contextmanager
def stopped_by_signals(stop: Callable[[], None]) -> Iterator[None]:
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
    tick: Callable[[], None],
    publish_final: Callable[[], None],
    interval: float,
    idle_timeout: float | None,
    tick_seconds: float = TICK_SECONDS,
) -> bool:
    """Publishes at most once in `interval` seconds, and only when there is news.

    It ticks after `tick_seconds` without that. Says whether a signal stopped it.
    """
    interrupted = threading.Event()

    def interrupt() -> None:
        interrupted.set()
        followed.stop()

    with stopped_by_signals(interrupt):
        last_news = tick_due = time.monotonic()
        due, published = last_news + min(interval, 1.0), followed.edition()
        while not followed.ended:
            news = followed.poll()
            now = time.monotonic()
            if news:
                last_news = now
            elif now - last_news >= (math.inf if idle_timeout is None else idle_timeout):
                followed.finish()
            if followed.ended:
                break
            if now >= due and followed.edition() != published:
                publish()
                # However slow a snapshot is, reading gets at least half of the time.
                due = now + max(interval, 2 * (time.monotonic() - now))
                tick_due, published = time.monotonic() + tick_seconds, followed.edition()
            elif now >= tick_due:
                tick()
                tick_due = now + max(tick_seconds, 2 * (time.monotonic() - now))
            elif not (news and followed.is_behind):
                time.sleep(min(POLL_SECONDS, due - now) if due > now else POLL_SECONDS)
        publish_final()
    return interrupted.is_set()
