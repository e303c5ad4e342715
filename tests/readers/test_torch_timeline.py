import json
import random

import pytest

from tests.support import ROOT, check_reader, cli

CASES = ROOT / "tests" / "data" / "cases"
KIB = 2**10
FORMS = ["kind_memory_timeline.json", "kind_memory_timeline.raw.json.gz"]


@pytest.mark.parametrize("name", FORMS)
def test_both_forms_give_the_peak_by_category(tmp_path, name):
    result = check_reader(CASES / name, tmp_path)
    (device,) = result["devices"].values()
    assert (result["anomalies"], result["findings"]) == ({}, [])
    assert (device["peak"]["bytes"], device["live_bytes"]) == (7_340_040, 4_718_592)
    assert device["peak"]["by_category"] == {
        **dict.fromkeys(("parameter", "optimizer"), 2048 * KIB),
        **dict.fromkeys(("input", "temporary", "autograd_detail"), 512 * KIB),
        "gradient": 1024 * KIB,
        "activation": 512 * KIB + 8,
    }


def random_rows(seed, length):
    chance = random.Random(seed)
    rows = [[0, *(chance.randrange(-50, 10**6) for _ in range(8))] for _ in range(length)]
    return [[10**15 + 7 * n for n in range(length)], rows]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_long_timeline_peaks_at_its_largest_row(tmp_path, indent):
    times, rows = document = random_rows(1, 6000)
    path = tmp_path / "timeline"
    path.write_text(json.dumps(document, indent=indent))
    result, sums = cli("replay", path, "--json").json, list(map(sum, rows))
    peak = result["devices"]["device"]["peak"]
    assert (peak["bytes"], peak["t"]) == (max(sums), times[sums.index(max(sums))] * 1000)
    assert result["complete"]


@pytest.mark.parametrize("share", [0.05, 0.5, 0.99])
def test_a_cut_timeline_is_incomplete(tmp_path, share):
    text, path = json.dumps(random_rows(2, 100)), tmp_path / "timeline"
    path.write_text(text[: int(share * len(text))])
    assert cli("replay", path, "--json").json["complete"] is False


@pytest.mark.parametrize(
    "text",
    [
        "[[1798211677366582], [[0, 1, 2]]]",
        "[[1798211677366582], [[0,0,0,0,0,0,0,0,1], [0,0,0,0,0,0,0,0,1]]]",
        "[[-1, 1, 8, 0], [5, 2, 8, 99]]",
        "[[-1, 1, 8, 0], " + "[" * 200_000,
    ],
    ids=["short row", "more rows", "no category", "deep"],
)
def test_a_damaged_timeline_gets_one_line(tmp_path, text):
    (tmp_path / "timeline").write_text(text)
    assert "damaged memory timeline" in cli("replay", tmp_path / "timeline").error
