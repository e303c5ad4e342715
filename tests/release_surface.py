"""What a release offers to programs: flags, signatures and JSON keys.

At a release, `python -m tests.release_surface > tests/data/releases/VERSION.json` pins it.
"""

import inspect
import json
import re
import tempfile
from pathlib import Path

import msgspec
import typer

import streamprof
from streamprof.cli import build_app
from tests.support import ROOT, cli, write_log

DATA = ROOT / "tests" / "data"
LOG, TRACE = DATA / "v1" / "log.jsonl", ROOT / "examples" / "transformer.pt.trace.json.gz"

# Objects whose keys are the input's own words.
_TABLES = re.compile(r"devices|by_\w+|anomalies|stacks|hparams|metrics|device_peaks|peak_bytes")
_DOCUMENTED_METHODS = {
    "Collector": ("feed", "snapshot", "on", "add"),
    "Handler": ("report",),
    "LogWriter": ("declare", "produce", "use", "release", "scope", "step", "write", "now", "close"),
    "Snapshot": ("to_dict", "to_json", "to_svg", "moment", "_repr_html_"),
}


def flags():
    """For each command, each flag: whether it takes a value, repeats, or is required."""
    return {
        name: {
            flag: [not getattr(param, "is_flag", False), param.multiple, param.required]
            for param in command.params
            for flag in (*param.opts, *param.secondary_opts)
            if flag.startswith("-")
        }
        for name, command in typer.main.get_command(build_app()).commands.items()
    }


def _unversioned(value):
    return repr(value).replace(streamprof.__version__, "VERSION")


def _parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _unversioned(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    found = {}
    for name in streamprof.__all__:
        value = getattr(streamprof, name)
        is_error = isinstance(value, type) and issubclass(value, Exception)
        found[name] = _parameters(value) if callable(value) and not is_error else []
        for method in _DOCUMENTED_METHODS.get(name, ()):
            found[f"{name}.{method}"] = _parameters(getattr(value, method))
    return found


def attributes():
    classes = {name: getattr(streamprof, name) for name in streamprof.__all__}
    return {
        name: sorted(member for member in dir(value) if not member.startswith("_"))
        for name, value in classes.items()
        if isinstance(value, type) and issubclass(value, msgspec.Struct)
    }


def _key_paths(value, path="", is_table=False):
    if isinstance(value, dict):
        for key, item in value.items():
            own = f"{path}.{'*' if is_table else key}"
            yield own
            yield from _key_paths(item, own, not is_table and bool(_TABLES.fullmatch(key)))
    elif isinstance(value, list):
        for item in value:
            yield from _key_paths(item, f"{path}[]")


def _leaking_run(path, batch):
    start = {"ev": "session_start", "t": 0, "hparams": {"batch": batch}}
    lines = [{"ev": "header", "version": 1, "rank": batch - 1}, start]
    for step in range(40):
        size = {"size": batch * 2**20, "device": "cuda:0"}
        lines.append({"ev": "step", "t": step, "step": step})
        lines.append({"ev": "produce", "t": step, "id": step, **size})
    return write_log(path, [*lines, {"ev": "session_end", "t": 40, "status": "success"}])


def json_keys():
    with tempfile.TemporaryDirectory() as scratch:
        job, out = Path(scratch, "job"), Path(scratch, "out")
        job.mkdir()
        small, _, large = (_leaking_run(job / f"run{n}.jsonl", n) for n in (1, 2, 3))
        module = DATA / "xla" / "cpu_control_flow.hlo.pb"
        commands = {
            "replay": ["replay", LOG],
            "replay a trace": ["replay", TRACE],
            "tail": ["tail", LOG],
            "tail a job": ["tail", job, "--idle-timeout", "200ms"],
            "diagnose": ["diagnose", LOG],
            "diagnose a leak": ["diagnose", large, "--capacity", "1GiB"],
            "report": ["report", LOG, "-o", out / "report.html"],
            "flow": ["flow", LOG],
            "ops": ["ops", TRACE],
            "heap": ["heap", module],
            "heap --list-modules": ["heap", module, "--list-modules"],
            "plan": ["plan", DATA / "mxnet" / "sparse_linear-1.5.1.log"],
            "plan a module": ["plan", module],
            "simulate": ["simulate", large],
            "diff": ["diff", small, large],
            "check": ["check", large, "--max-peak", "1", "--no-leaks"],
            "ranks": ["ranks", job],
            "runs": ["runs", job, "--capacity", "1GiB"],
            "runs of TensorBoard": ["runs", DATA / "tensorboard" / "hparams_logdir"],
            "export": ["export", LOG, "--to", "log", "-o", out / "log"],
            "export to TensorBoard": ["export", job, "--to", "tensorboard", "-o", out / "board"],
        }
        return {
            name: sorted(set(_key_paths(json.loads(cli(*arguments, "--json").out))))
            for name, arguments in commands.items()
        }


if __name__ == "__main__":
    parts = (flags, signatures, attributes, json_keys)
    print(json.dumps({part.__name__: part() for part in parts}, separators=(",", ":")))
