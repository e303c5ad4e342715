import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from streamprof.base.errors import InputError
from streamprof.base.paths import as_argument
from streamprof.base.units import SECOND, parse_time
from streamprof.cli import common, periodic
from streamprof.cli.export import Experiment
from streamprof.export.snapshot_folder import SnapshotFolder
from streamprof.ledger.collector import Collector
from streamprof.pipeline.driver import Periodic
from streamprof.pipeline.folders import names_many
from streamprof.pipeline.follow.log import Follower
from streamprof.pipeline.follow.loop import Followed, run_tail
from streamprof.pipeline.questions import new_collector
from streamprof.render.text.live_view import live_view
from streamprof.render.text.terminal import say, show, tell

if TYPE_CHECKING:
    from streamprof.compare.job import Ranks
    from streamprof.export.tensorboard.live import LiveSessions
    from streamprof.serve.dashboard import Dashboard
    from streamprof.snapshot import Snapshot

LOOPBACK, PORT = "127.0.0.1", 8642


@dataclass
class _Plan:
    """What following one log and following a job have in common."""

    top: int
    capacity: int | None
    every: str | None
    idle_timeout: str | None
    folder: SnapshotFolder | None
    sessions: "LiveSessions | None"
    as_json: bool
    strict: bool
    dashboard: "Dashboard | None" = None

    def serve(self, result: "Snapshot | Ranks", *, final: bool = False) -> None:
        if self.dashboard:
            self.dashboard.publish(result, final=final)

    def new_collector(self, file: str, name: str | None = None) -> Collector:
        collector = new_collector(top=self.top, capacity=self.capacity)
        if self.sessions:
            self.sessions.attach(file, collector, name)
        return collector

    def run(
        self, followed: Followed, publish: Callable[[bool], None], conclude: Callable[[], None]
    ) -> None:
        """`publish` is told whether the snapshot is a numbered one."""

        def publish_all() -> None:
            publish(self.every is not None)
            if self.sessions:
                self.sessions.flush()

        def publish_final() -> None:
            if self.sessions:
                tell(*(f"streamprof: {note}" for note in self.sessions.finish()))
            conclude()

        idle = None if self.idle_timeout is None else parse_time(self.idle_timeout) / SECOND
        run_tail(
            followed, publish_all, publish_final, parse_time(self.every or "1s") / SECOND, idle
        )


def command(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="A growing log, a pipe, - for standard input, or a job's folder or glob.",
        ),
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
    serve: Annotated[
        bool, typer.Option("--serve", help="Serve a live page, its JSON and Prometheus gauges.")
    ] = False,
    host: Annotated[
        str, typer.Option("--host", metavar="ADDRESS", help="Where --serve listens.")
    ] = LOOPBACK,
    port: Annotated[
        int, typer.Option("--port", metavar="N", min=0, max=65535, help="0 takes any free port.")
    ] = PORT,
    allow_host: Annotated[
        list[str] | None,
        typer.Option("--allow-host", metavar="NAME", help="A further name for the server."),
    ] = None,
    tensorboard: Annotated[
        Path | None,
        typer.Option("--tensorboard", metavar="DIR", help="Write each step to this log folder."),
    ] = None,
    hparam: common.Hparams = None,
    experiment: Experiment = None,
    top: periodic.Top = 20,
    capacity: common.Capacity = None,
    as_json: common.Json = False,
    strict: common.Strict = False,
) -> None:
    """Follow a log, or all the ranks of a job, and show their memory live."""
    hparams = common.parse_hparams(hparam)
    if tensorboard is None and (hparams or experiment is not None):
        raise typer.BadParameter("--hparam and --experiment need --tensorboard DIR")
    if not serve and (allow_host or (host, port) != (LOOPBACK, PORT)):
        raise typer.BadParameter("--host, --port and --allow-host need --serve")
    is_job = names_many(file)
    if is_job and every_events is not None:
        raise typer.BadParameter("--every-events counts one log; give --every for a folder")
    folder = periodic.open_folder(file, output, every, every_events, keep)
    sessions = None
    if tensorboard is not None:
        from streamprof.export.tensorboard.live import LiveSessions

        sessions = LiveSessions(tensorboard, hparams, experiment)
    plan = _Plan(top, capacity, every, idle_timeout, folder, sessions, as_json, strict)
    with ExitStack() as stack:
        if serve:
            from streamprof.serve.dashboard import serving

            reopen = [as_argument(file)]
            plan.dashboard = stack.enter_context(serving(reopen, host, port, allow_host or ()))
            tell(f"streamprof: serving at {plan.dashboard.url}")
        if not is_job:
            try:
                _follow_log(file, every_events, plan)
                return
            except InputError:
                if not os.path.isdir(file):  # or what we waited for has turned out to be a folder
                    raise
        _follow_job(file, plan)


def _follow_log(file: str, every_events: int | None, plan: _Plan) -> None:
    with ExitStack() as stack:
        view = stack.enter_context(live_view(to_stderr=plan.as_json))

        def publish(numbered: bool, snapshot: "Snapshot | None" = None) -> None:
            snapshot = snapshot or follower.snapshot()
            plan.serve(snapshot)
            if plan.folder:
                plan.folder.write(snapshot, numbered=numbered)
            view.update(snapshot)

        def conclude() -> None:
            snapshot = follower.snapshot()
            plan.serve(snapshot, final=True)
            stack.close()
            periodic.conclude(snapshot, file, plan.folder, plan.as_json, plan.strict)

        counted = Periodic(partial(publish, True), every_events=every_events)
        follower: Follower = Follower(file, lambda: plan.new_collector(file), view.notify, counted)
        plan.run(follower, publish, conclude)


def _follow_job(location: str, plan: _Plan) -> None:
    from streamprof.cli import folders as many
    from streamprof.cli.ranks import next_step
    from streamprof.pipeline.follow.job import JobFollower
    from streamprof.render.svg.job import ranks_svg
    from streamprof.render.text.job import ranks_text
    from streamprof.render.text.live_job import show_job

    folder = plan.folder
    with ExitStack() as stack:
        view = stack.enter_context(live_view(to_stderr=plan.as_json))
        job = JobFollower(location, plan.new_collector, view.notify)
        if plan.sessions:
            job.on_end = plan.sessions.close

        def publish(numbered: bool) -> None:
            result = job.result()
            if result.ranks:
                plan.serve(result)
                if folder:
                    folder.write_pair(ranks_svg(result, running=True), result, numbered=numbered)
                show_job(view, result)

        def conclude() -> None:
            result = job.result()
            stack.close()
            if not result.ranks:
                raise result.nothing_read(location)
            plan.serve(result, final=True)
            if folder:
                folder.write_pair(ranks_svg(result), result, numbered=False)
            if plan.as_json:
                common.print_json(result)
            else:
                show(*ranks_text(result), "")
                if folder:
                    say(f"Wrote {folder.path / 'latest.svg'} and {folder.path / 'latest.json'}")
                say(next_step(result, job.root))
            many.warn_of_repairs(result, plan.strict)

        plan.run(job, publish, conclude)
