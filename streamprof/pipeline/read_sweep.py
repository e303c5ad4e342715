"""Gathers the sessions of a sweep from traces and from TensorBoard's event files."""

from streamprof.base.errors import InputError
from streamprof.base.paths import natural_order
from streamprof.base.units import plural
from streamprof.compare.sweep import Run, Runs, run_of_logged, run_of_trace
from streamprof.events.devices import is_device
from streamprof.pipeline.driver import Driver
from streamprof.pipeline.folders import Folder
from streamprof.pipeline.inputs import Input
from streamprof.pipeline.parallel import FilesDone, replay_all
from streamprof.pipeline.questions import figures, new_collector
from streamprof.predict.whatif.moments import MomentsHandler
from streamprof.readers.tensorboard.logdir import LogDir
from streamprof.snapshot import Snapshot
from streamprof.snapshot.anomalies import Anomalies


def read_runs(
    inputs: Folder,
    *,
    peak_metric: str | None = None,
    device: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: FilesDone | None = None,
) -> Runs:
    """The sessions in name order. A log and its own export count once."""
    result = Runs()
    exported = _add_logged(result, inputs, peak_metric)
    taken = {run.name for run in result.sessions}
    digests, unreadable, notes = replay_all(
        inputs,
        device=device,
        jobs=jobs,
        scheduler=scheduler,
        progress=progress,
        replay=_with_moments,
    )
    result.notes += notes
    result.skip(unreadable, read_any=bool(digests or result.sessions))
    for path, name in inputs.short_names().items():
        if (digest := digests.get(path)) is None:
            continue
        if digest.fingerprint not in exported:
            name = inputs.name(path) if name in taken else name
            result.sessions.append(run_of_trace(name, digest))
            result.count(inputs.name(path), digest)
        elif peak_metric is None:
            for run in exported[digest.fingerprint]:
                run.peak_bytes, run.device = digest.peak_bytes, digest.device
                run.moments = digest.moments
    if device is not None and peak_metric is None:
        _drop_other_peaks(result, device)
    if not result.sessions:
        if inputs.event_files:
            damage = f" ({result.warnings[0]})" if result.warnings else ""
            raise InputError(
                f"no event file in {inputs.root} starts an HParams session{damage}; "
                "log hyperparameters there, or give a folder of traces"
            )
        raise result.nothing_read(inputs.root)
    result.sessions.sort(key=lambda run: natural_order(run.name))
    return result


def _with_moments(path: str) -> Snapshot:
    collector = new_collector([*figures(), MomentsHandler])
    return Driver(Input(path), collector).run(accept_saved=True)


def _drop_other_peaks(result: Runs, device: str) -> None:
    """An exported session has the exact peak of its main device only."""
    others = [run for run in result.sessions if run.device and not is_device(run.device, device)]
    for run in others:
        run.peak_bytes = run.device = None
    if others:
        result.notes.append(
            f"The peak on {device} is not known for {plural(len(others), 'exported session')}; "
            "give their traces too, or --peak-metric."
        )


def _add_logged(result: Runs, inputs: Folder, peak_metric: str | None) -> dict[str, list[Run]]:
    """Returns the sessions that streamprof exported, by their trace's fingerprint."""
    anomalies, damage = Anomalies(), Snapshot()
    logdir = LogDir(inputs.root, inputs.event_files, anomalies)
    declared, sessions = logdir.declared_metrics(), logdir.sessions()
    anomalies.report(damage)
    result.count("", damage)
    runs = [run_of_logged(session, declared, peak_metric) for session in sessions]
    result.sessions += runs
    if peak_metric is not None and not any(run.peak_metric for run in runs):
        raise InputError(f"no session has a scalar {peak_metric!r}; check --peak-metric")
    if metrics := sorted({run.peak_metric for run in runs if run.peak_metric}):
        result.notes.append(f"Peaks of TensorBoard sessions are the last {' or '.join(metrics)}.")
    exported: dict[str, list[Run]] = {}
    for session, run in zip(sessions, runs, strict=True):
        if outcome := session.outcome:
            exported.setdefault(outcome.trace, []).append(run)
            counts = outcome.anomalies.items()
            warnings = [f"{name} ({count:,}): in the exported trace" for name, count in counts]
            repairs = Snapshot(
                complete=outcome.complete, anomalies=outcome.anomalies, warnings=warnings
            )
            result.count(session.name, repairs)
    return exported
