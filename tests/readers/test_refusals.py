import json
import struct

import pytest

from tests.support import ROOT, cli

EVENTS = [{"t": 1, "ev": "produce", "id": 1, "size": 8}, {"ev": "release", "t": 2, "id": 1}]
WEIGHTS = json.dumps({"fc.weight": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}})
POINTER = (ROOT / "tests" / "data" / "cases" / "kind_lfs_pointer.pickle").read_bytes()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (POINTER, "Git LFS pointer to a file of 14,996 bytes; run git lfs pull"),
        (json.dumps(EVENTS).encode(), "one JSON array"),
        (json.dumps(EVENTS, indent=2).encode(), "one JSON array"),
        (struct.pack("<Q", len(WEIGHTS)) + WEIGHTS.encode() + bytes(8), "model checkpoint"),
        (b"GGUF\3\0\0\0" + bytes(99), "model checkpoint"),
    ],
    ids=["lfs", "array", "indented array", "safetensors", "gguf"],
)
def test_a_refusal_names_the_cause(tmp_path, content, words):
    (tmp_path / "file").write_bytes(content)
    assert words in cli("replay", tmp_path / "file").error
