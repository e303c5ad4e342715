import json
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.compare.many_logs import write_training
from tests.support import STREAMPROF, cli, cli_process, wait_for

LOOPBACK_ONLY = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


class Cluster:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        contact = folder / "scheduler.json"
        self.scheduler = self._dask("scheduler", "--port", "0", "--scheduler-file", contact)
        wait_for(lambda: contact.exists() and contact.read_text().endswith("}"))
        self.address = json.loads(contact.read_text())["address"]

    def start(self, *command, **options):
        process = self._stack.enter_context(subprocess.Popen(command, cwd=self._folder, **options))
        self._stack.callback(process.kill)
        return process

    def _dask(self, *arguments):
        return self.start(sys.executable, "-m", "dask", *arguments, *LOOPBACK_ONLY)

    def worker(self, name):
        return self._dask("worker", self.address, "--nthreads", "1", "--no-nanny", "--name", name)

    def ranks(self, job):
        command = (*STREAMPROF, "ranks", job, "--scheduler", self.address, "--json")
        return self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.fixture
def distributed():
    return pytest.importorskip("distributed")


@pytest.fixture
def cluster(tmp_path, distributed):
    with ExitStack() as stack:
        yield Cluster(tmp_path, stack)


@pytest.fixture
def job(tmp_path):
    for rank in range(16):
        write_training(tmp_path / "job" / f"rank{rank}.jsonl", [rank * 1000] * 2000)
    (tmp_path / "job" / "rank16.jsonl").write_bytes(b"\x01\x02")
    return tmp_path / "job"


def test_a_cluster_that_loses_a_worker_gives_the_local_result(distributed, cluster, job):
    doomed, _ = cluster.worker("doomed"), cluster.worker("survivor")
    with distributed.Client(cluster.address, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=120)
        workers = client.scheduler_info()["workers"]
        (victim,) = (address for address in workers if workers[address]["name"] == "doomed")
        ranks = cluster.ranks("job")

        def is_midway():
            done = client.run(
                lambda dask_worker: dask_worker.state.executed_count, workers=[victim]
            )
            return done[victim] and client.processing()[victim]

        wait_for(is_midway)
        doomed.kill()
    out, err = ranks.communicate(timeout=240)
    local = cli("ranks", job, "--jobs", 1, "--json")
    assert (ranks.returncode, err) == (0, local.err)
    assert json.loads(out) == local.json
    assert (len(local.json["ranks"]), local.json["worst_rank"]) == (16, 15)


def test_losing_the_scheduler_is_one_line(distributed, cluster, job):
    ranks = cluster.ranks(job)
    with distributed.Client(cluster.address, set_as_default=False) as client:
        wait_for(lambda: client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
    cluster.scheduler.kill()
    _, err = ranks.communicate(timeout=120)
    assert (ranks.returncode, err.count("\n")) == (1, 1), err
    assert "lost the Dask scheduler" in err


def test_a_scheduler_without_workers_is_not_waited_on_for_ever(cluster, job, monkeypatch):
    monkeypatch.setattr("streamprof.pipeline.parallel.cluster.WORKERLESS_SECONDS", 1)
    assert "dask worker" in cli("ranks", job, "--scheduler", cluster.address).error


@pytest.mark.parametrize("port", ["closed", "silent"])
def test_an_unreachable_scheduler_is_one_line(distributed, job, port):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        if port == "closed":
            server.close()
        line = cli_process("ranks", job, "--scheduler", address).error
    assert f"cannot reach a Dask scheduler at {address}" in line


def test_without_dask_the_extra_is_named(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "'dask' extra" in cli("ranks", job, "--scheduler", "unused").error


def test_a_cluster_exports_the_same_table_as_this_machine(cluster, tmp_path):
    cluster.worker("only")
    for rank in range(3):
        write_training(tmp_path / "job" / f"rank{rank}.jsonl", [rank * 1000] * 5)
    export = ("export", tmp_path / "job", "--to", "parquet", "-o")
    assert cli_process(*export, tmp_path / "far", "--scheduler", cluster.address).status == 0
    assert cli(*export, tmp_path / "near").status == 0
    assert (tmp_path / "far").read_bytes() == (tmp_path / "near").read_bytes()
