from contextlib import ExitStack
from typing import Annotated

import typer

from streamprof.cli import common, periodic
from streamprof.collector import Collector
from streamprof.follow import Follower
from streamprof.render.live_view import live_view
from streamprof.tail import run_tail
from streamprof.units import SECOND, parse_time


def command(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A growing log, a pipe, or - for standard input.")
    ],
    output: periodic.Folder = None,
    every: Annotated[
        str | None,
        common.time_option("--every", help="Take a snapshot this often in wall time.", zero=False),
    ] = None,
    every_events: periodic.EveryEvents = None,
    keep: periodic.Keep = None,
    idle_timeout: Annotated[
        str | None, common.time_option("--idle-timeout", help="Stop after this long without input.")
    ] = None,
    top: periodic.Top = 20,
    capacity: common.Capacity = None,
    as_json: common.Json = False,
    strict: common.Strict = False,
) -> None:
    """Follow a log while it is written, and show its memory live."""
    folder = periodic.open_folder(file, output, every, every_events, keep)
    with ExitStack() as stack:
        view = stack.enter_context(live_view(to_stderr=as_json))
        follower = Follower(
            file, lambda: Collector(top=top, capacity=capacity), view.notify, every_events
        )

        def publish(numbered: bool) -> None:
            snapshot = follower.snapshot()
            if folder:
                folder.write(snapshot, numbered=numbered)
            view.update(snapshot)

        def publish_final() -> None:
            snapshot = follower.snapshot()
            stack.close()
            periodic.conclude(snapshot, file, folder, as_json, strict)

        follower.on_count = lambda: publish(numbered=True)
        run_tail(
            follower,
            lambda: publish(numbered=every is not None),
            publish_final,
            interval=parse_time(every or "1s") / SECOND,
            idle_timeout=None if idle_timeout is None else parse_time(idle_timeout) / SECOND,
        )
