"""Another package adds a format and a question, each in one file."""

import os
import re
import subprocess
import sys

from tests.support import ROOT, cli_process

GUIDE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
FILES = dict(re.findall(r"```(?:python|toml)\n# (\S+)\n(.*?)```", GUIDE, re.DOTALL))


def install(tmp_path):
    """Builds the package that the guide shows, and installs it in a folder of its own."""
    source, target = tmp_path / "source", tmp_path / "site"
    for name in ("pyproject.toml", "shelf/reader.py", "shelf/question.py"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(FILES[name])
    (source / "shelf" / "__init__.py").touch()
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-index", "--target", target, source], check=True)
    return target


def with_path(folder):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}


def test_both_are_seen_in_the_text_and_the_report(tmp_path):
    env = with_path(install(tmp_path))
    trace = tmp_path / "trace"
    trace.write_text("SHELF\n0 + 1 4096 weights\n5 + 2 1024 scratch\n7 - 2\n9 + 3 8 loss\n10 - 3\n")
    text = cli_process("replay", trace, env=env).out
    assert "peak 5.00 KiB" in text
    assert re.search(r"byte_nanoseconds.*\n +scratch: 2,048\n +loss: 8\n", text)
    assert cli_process("replay", trace, "--json", env=env).json["source"] == "shelf"
    assert cli_process("report", trace, "-o", tmp_path / "page", env=env).status == 0
    page = (tmp_path / "page").read_text(encoding="utf-8")
    assert '"title":"byte_nanoseconds"' in page
    assert '["scratch",2048]' in page


def test_a_broken_plugin_is_named_and_passed_over(tmp_path):
    info = tmp_path / "broken-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[streamprof.handlers]\nq = nowhere:Question\n")
    log = ROOT / "tests" / "data" / "v1" / "log.jsonl"
    outcome = cli_process("replay", log, env=with_path(tmp_path))
    assert (outcome.status, "nowhere:Question was not loaded" in outcome.err) == (0, True)
