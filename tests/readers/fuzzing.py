"""Damages a small file of each format, and holds that the answer is a result or one line."""

import gzip
import random
import re

from tests.support import DATA, cli

SEEDS = [
    "v1/log.jsonl",
    "v1/snapshot.json",
    "tables/version_1.parquet",
    "cases/kind_snapshot.html",
    "cases/kind_snapshot.json",
    "cases/kind_snapshot.zip",
    "cases/kind_snapshot_protocol2.pickle",
    "cases/kind_snapshot_torch_save.pt",
    "cases/verdict_3_mempool_oom.pickle",
    "cases/verdict_6_unseen_memory.jsonl",
    "cases/verdict_7_gpu_memory_unrecorded.json",
    "cases/verdict_9_output_before_trace.json",
    "cases/kind_oom_torch_2.txt",
    "cases/kind_oom_malloc_async.txt",
    "cases/kind_memory_summary.txt",
    "cases/kind_memory_timeline.json",
    "cases/kind_memory_timeline.raw.json.gz",
    "cases/kind_jax_device_memory.prof",
    "cases/kind_xla.memory-usage-report.txt",
    "xla/usage_report_jax_0_5.txt",
    "xla/cpu_mlp.hlo.pb.gz",
    "xla/tpu_control_flow.hlo.pb.gz",
    "xla/tf_cpu_bfc.xplane.pb",
    "megengine/convnet_dtr.memory_flow.svg.gz",
    "megengine/convnet.graph_profile.json.gz",
    "megengine/convnet_dtr.chrome_timeline.json.gz",
    "mxnet/convnet-1.9.1.log.gz",
    "mxnet/sparse_linear-1.5.1.log",
    "mxnet/convnet-1.9.1.profile.json.gz",
]
_NUMBER = re.compile(rb"\d+")
_ODD = (b"0", b"-1", b"9" * 19, b"9" * 400, b"1e999", b"NaN", b"null", b'""', b"[]", b"{}", b"1.5")


def content_of(seed):
    content = (DATA / seed).read_bytes()
    return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content


def damaged(content, chance):
    for _ in range(chance.choice((1, 1, 2, 5))):
        at = chance.randrange(len(content) + 1)
        length = chance.choice((1, 2, 20, 400))
        before, piece, after = content[:at], content[at : at + length], content[at + length :]
        number = _NUMBER.search(content, at)
        match chance.randrange(8):
            case 0:
                content = before
            case 1:
                content = before + after
            case 2:
                content = before + piece * chance.choice((2, 50, 2000)) + after
            case 3:
                content = before + chance.randbytes(len(piece)) + after
            case 4 | 5 if number:
                content = content[: number.start()] + chance.choice(_ODD) + content[number.end() :]
            case _:
                content = before + chance.randbytes(1) + content[at + 1 :]
    return content


def try_once(path, content, number, commands=(("replay", "--json"), ("diagnose",))):
    """A traceback comes out as the exception itself."""
    chance = random.Random(number)
    path.write_bytes(damaged(content, chance))
    name, *flags = chance.choice(commands)
    outcome = cli(name, path, *flags)
    assert outcome.status == 0 or outcome.error.startswith("streamprof: error: "), outcome
