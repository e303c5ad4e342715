import json

import pytest
from jsonschema import Draft202012Validator

from streamprof.snapshot.schemas import SCHEMAS
from tests.support import ROOT, cli, sample

EXAMPLE = ROOT / "examples" / "transformer.pt.trace.json.gz"


def schema(name):
    return json.loads((ROOT / "schemas" / name).read_text())


def meaning(text):
    """Without the wording and the order of alternatives, which vary with Python and msgspec."""

    def normal(members):
        members.pop("description", None)
        if "anyOf" in members:
            members["anyOf"].sort(key=json.dumps)
        return members

    return json.loads(text, object_hook=normal)


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_files_are_up_to_date(name):
    Draft202012Validator.check_schema(schema(name))
    saved, fresh = json.dumps(schema(name)), json.dumps(SCHEMAS[name]())
    assert meaning(saved) == meaning(fresh), "run python -m streamprof.schemas schemas"


@pytest.mark.parametrize("source", [None, "pytorch/snap_oom_expandable_3gpu.pickle"])
def test_real_output_is_valid(source):
    path = sample(source) if source else EXAMPLE
    Draft202012Validator(schema("snapshot.schema.json")).validate(
        cli("replay", path, "--json").json
    )
    lines = map(json.loads, cli("export", path, "--to", "log", "-o", "-").out.splitlines())
    validator = Draft202012Validator(schema("log.schema.json"))
    for line in {tuple(line.items())[:1] + tuple(line): line for line in lines}.values():
        validator.validate(line)


@pytest.mark.parametrize(
    "line", [{"ev": "produce", "t": 0}, {"ev": "produce", "t": 0, "id": 1, "size": -1}, {"t": 0}]
)
def test_a_wrong_line_is_invalid(line):
    assert not Draft202012Validator(schema("log.schema.json")).is_valid(line)
