"""Runs a task for each file on a `dask.distributed` cluster."""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from streamprof.base.errors import StreamprofError, missing_extra
from streamprof.base.text import shorten
from streamprof.compare.digest import Unreadable

CONNECT_SECONDS = 3
WORKERLESS_SECONDS = 30  # a cluster may be starting or replacing its workers
_POLL_SECONDS = 0.05

AnswerT = TypeVar("AnswerT")


def on_cluster(
    task: Callable[[str], AnswerT], files: Sequence[str], address: str
) -> Generator[tuple[str, AnswerT | Unreadable]]:
    """Each file with its answer, as they finish. Dask redoes the work of a worker that dies."""
    try:
        import distributed
    except ImportError as error:
        raise missing_extra("--scheduler", "dask") from error
    with _quiet_dask():
        client = _connect(distributed, address)
        try:
            futures = client.map(task, files, pure=False)
            yield from _answers(distributed, client, dict(zip(futures, files, strict=True)))
        except (OSError, CancelledError) as error:
            raise StreamprofError(
                f"lost the Dask scheduler at {address}; start it again, or leave out --scheduler"
            ) from error
        finally:
            with suppress(OSError):
                client.close(timeout=CONNECT_SECONDS)


@contextmanager
def _quiet_dask() -> Iterator[None]:
    """Dask logs a traceback for each failure that we report in a line."""
    level = logging.root.manager.disable
    logging.disable()  # its many loggers each set a level of their own
    try:
        yield
    finally:
        logging.disable(level)


def _connect(distributed: Any, address: str) -> Any:
    """Dask's timeout leaves out the handshake, so a port that stays silent would hang it."""
    outcome: list[Any] = []

    def connect() -> None:
        try:
            if not address.strip():  # Dask would start a cluster of its own
                raise ValueError("the address is empty")
            client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
            outcome.append(client)
        except Exception as error:  # a bad address fails in many ways, by its scheme
            outcome.append(error)

    thread = threading.Thread(target=connect, daemon=True)
    thread.start()
    thread.join(2 * CONNECT_SECONDS)
    answer = outcome[0] if outcome else TimeoutError("it does not answer as one")
    if isinstance(answer, Exception):
        raise StreamprofError(
            f"cannot reach a Dask scheduler at {address} ({_first_line(answer)}); "
            "check the address, or start one with: dask scheduler"
        ) from answer
    return answer


def _first_line(error: BaseException) -> str:
    return shorten(str(error).strip().partition("\n")[0] or type(error).__name__, 160)


def _answers(distributed: Any, client: Any, files: dict[Any, str]) -> Iterator[tuple[str, Any]]:
    finishing = distributed.as_completed(list(files), loop=client.loop)
    last_sign = time.monotonic()
    while files:
        for future in finishing.next_batch(block=False):
            try:
                answer = future.result(timeout=CONNECT_SECONDS)
            except (TimeoutError, distributed.TimeoutError):  # its worker died holding the answer
                finishing.add(future)
                continue
            except distributed.KilledWorker:
                answer = Unreadable(files[future], "every worker that read it died")
            except (OSError, CancelledError):
                raise
            except Exception as error:
                raise StreamprofError(
                    f"the cluster could not run the task ({_first_line(error)}); "
                    "install this version of streamprof for the scheduler and every worker"
                ) from error
            yield files.pop(future), answer
            future.release()
            last_sign = time.monotonic()
        time.sleep(_POLL_SECONDS)
        if client.status != "running":
            raise ConnectionError(client.status)
        idle = time.monotonic() - last_sign
        if idle > 1 and client.nthreads():
            last_sign = time.monotonic()
        elif idle > WORKERLESS_SECONDS:
            raise StreamprofError(
                f"the Dask scheduler has had no worker for {WORKERLESS_SECONDS} s; "
                f"start some with: dask worker {client.scheduler.address}"
            )
