"""Serves the newest result of `tail`: the page, the JSON and the gauges, all from memory.

The tail only ever swaps one reference. Rendering and sending happen on the server's threads.
"""

import ipaddress
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any
from urllib.parse import parse_qs, urlsplit

from waitress import wasyncore
from waitress.server import create_server

from streamprof.base.errors import StreamprofError
from streamprof.base.files import dump_json
from streamprof.base.units import plural
from streamprof.compare.job import Ranks
from streamprof.render.data import metrics
from streamprof.render.report import page_html
from streamprof.render.report.model import page_data
from streamprof.render.report.sections import rank_section
from streamprof.snapshot import Snapshot

_FAREWELL_SECONDS = 1.5  # for open pages to fetch the final state
_JSON, _TEXT = "application/json", "text/plain; charset=utf-8"

Reply = tuple[str, str, bytes]  # status, content type, body


class _Edition:
    """One result, rendered only if somebody asks."""

    def __init__(self, result: Snapshot | Ranks, reopen: Sequence[str], following: bool) -> None:
        self.result = result
        self.id = os.urandom(6).hex()
        self._reopen = reopen
        self._following = following

    @cached_property
    def page(self) -> dict[str, Any]:
        result = self.result
        if isinstance(result, Snapshot):
            data = page_data(result, reopen=self._reopen)
        else:
            job = Snapshot(name=self._reopen[0], complete=result.complete)
            data = page_data(job, [rank_section(result, self._following)])
            data["overview"] = plural(len(result.ranks), "rank")
        return data | {"edition": self.id, "following": self._following}


class Dashboard:
    """A WSGI application."""

    def __init__(self, reopen: Sequence[str], is_allowed: Callable[[str], bool]) -> None:
        self._reopen = reopen
        self._is_allowed = is_allowed
        self._edition = _Edition(Snapshot(name=reopen[0]), reopen, following=True)
        self.last_poll = -_FAREWELL_SECONDS
        self.url = ""

    def publish(self, result: Snapshot | Ranks, *, final: bool = False) -> None:
        self._edition = _Edition(result, self._reopen, following=not final)

    def __call__(self, request: dict[str, Any], start: Callable[..., Any]) -> Iterable[bytes]:
        status, content_type, body = self._reply(request)
        headers = {"Content-Type": content_type, "Cache-Control": "no-store"}
        start(status, [*headers.items(), ("X-Content-Type-Options", "nosniff")])
        return [body]

    def _reply(self, request: dict[str, Any]) -> Reply:
        if not self._is_allowed(request.get("HTTP_HOST", "")):
            return "403 Forbidden", _TEXT, b"This host name is not allowed; see --allow-host.\n"
        if request["REQUEST_METHOD"] not in ("GET", "HEAD"):
            return "405 Method Not Allowed", _TEXT, b"Only GET is served.\n"
        edition = self._edition
        match request["PATH_INFO"]:
            case "/":
                return "200 OK", "text/html; charset=utf-8", page_html(edition.page).encode()
            case "/page.json":
                self.last_poll = time.monotonic()
                if parse_qs(request.get("QUERY_STRING", "")).get("after") == [edition.id]:
                    return "204 No Content", _JSON, b""
                return "200 OK", _JSON, dump_json(edition.page)
            case "/snapshot.json":
                return "200 OK", _JSON, dump_json(edition.result)
            case "/metrics":
                return "200 OK", metrics.CONTENT_TYPE, metrics.metrics_text(edition.result)
        return "404 Not Found", _TEXT, b"Try /, /snapshot.json or /metrics.\n"


def host_check(names: Iterable[str], loopback_only: bool) -> Callable[[str], bool]:
    """A page of another site can reach us only under a name of its own, never a bare address."""
    known = {"localhost", *(name.lower() for name in names)}
    if not loopback_only:
        known.add(socket.gethostname().lower())

    def is_allowed(header: str) -> bool:
        with suppress(ValueError):
            parts = urlsplit(f"//{header}")
            host = parts.hostname or ""
            if parts.netloc == header and parts.username is None:
                return host in known or ipaddress.ip_address(host).is_loopback or not loopback_only
        return False

    return is_allowed


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise StreamprofError(
            f"cannot serve on {host}, port {port}: {cause}; choose another with --port or --host"
        ) from error


@contextmanager
def serving(
    reopen: Sequence[str], host: str, port: int, other_names: Sequence[str] = ()
) -> Iterator[Dashboard]:
    listener = _listen(host, port)
    address, port = listener.getsockname()[:2]
    bound = ipaddress.ip_address(address)
    dashboard = Dashboard(reopen, host_check([host, *other_names], bound.is_loopback))
    shown = "localhost" if bound.is_unspecified else f"[{host}]" if ":" in host else host
    dashboard.url = f"http://{shown}:{port}/"
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    connections: dict[int, Any] = {}
    server: Any = create_server(
        dashboard,
        connections,
        sockets=[listener],
        ident="streamprof",
        channel_timeout=30,
        max_request_body_size=4096,
        log_socket_errors=False,
        asyncore_use_poll=True,
    )
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        yield dashboard
        if time.monotonic() - dashboard.last_poll < _FAREWELL_SECONDS:
            time.sleep(_FAREWELL_SECONDS)
    finally:
        server.task_dispatcher.shutdown(timeout=1)
        server.trigger.pull_trigger(lambda: wasyncore.close_all(connections))
        thread.join(timeout=2)
