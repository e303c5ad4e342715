import json

import pytest

from streamprof import ops
from tests.support import check_reader, cli, expected, sample

PROFILE = "megengine/convnet.graph_profile"
FIGURES = ("time", "computation", "memory", "flops", "bandwidth")
QUERIES = expected(PROFILE)["queries"]


def run(*flags):
    return cli("ops", sample(f"{PROFILE}.json"), *flags)


def everything():
    return run("-t", "0", "--json").json["device"]


def assert_same_rows(rows, records):
    assert len(rows) == len(records)
    for row, record in zip(rows, records, strict=True):
        assert (row["name"], row["type"]) == (record.get("name"), record["type"])
        assert (row["id"] or "N/A", row["count"]) == (record["id"], record.get("count", 1))
        for key in ("in_shapes", "in_layouts", "out_shapes"):
            assert row[key] == record[key]
        for key in FIGURES:
            unknown = record[key] in (None, "inf", "nan")
            assert row[key] == (None if unknown else pytest.approx(record[key], rel=1e-12)), key


@pytest.mark.parametrize(
    "query",
    [q for q in QUERIES if "records" in q and q["args"] != ["-t", "4", "--order-by", "bandwidth"]],
    ids=lambda query: " ".join(query["args"])[:60],
)
def test_a_query_gives_the_rows_of_megengines_tool(query):
    document = run(*query["args"], "--json").json
    assert_same_rows(document["host" if "host" in query["args"] else "device"], query["records"])
    for total in ("total_device_time", "total_host_time"):
        assert document[total] == pytest.approx(expected(PROFILE)[total], rel=1e-12)
    assert document["anomalies"] == {}
    assert run(*query["args"]).status == 0


def test_the_plain_dump_is_that_of_megengines_tool():
    flags = ["-t", "4", "--dump-only-opr"]
    (query,) = [query for query in expected(PROFILE)["queries"] if query["args"] == flags]
    assert run(*flags).out == query["stdout"]


@pytest.mark.parametrize("order", ["computation", "+computation", "flops", "bandwidth"])
def test_missing_figures_and_zero_times_sort_last(order):
    key = order.lstrip("+")
    figures = [row[key] for row in run("-t", "0", "--order-by", order, "--json").json["device"]]
    known = sorted((row[key] for row in everything() if row[key] is not None), reverse=order == key)
    assert 0 < len(known) < len(figures)
    assert figures == known + [None] * (len(figures) - len(known))


def test_ascending_computation_equals_the_patched_tool():
    flags = ["-t", "5", "--order-by", "+computation"]
    (query,) = [query for query in expected(PROFILE)["queries"] if query["args"] == flags]
    rows = run(*flags, "--json").json["device"]
    assert_same_rows(rows, query["records_with_comparison_patched"])


@pytest.mark.parametrize("reduce", [max, min])
def test_max_and_min_skip_missing_figures(reduce):
    flags = ["-t", "0", "--aggregate-by", "type", "--aggregate", reduce.__name__, "--json"]
    groups, rows = run(*flags).json["device"], everything()
    assert len(groups) == 23
    for group in groups:
        work = [row["computation"] for row in rows if row["type"] == group["type"]]
        assert group["computation"] == reduce(filter(None, work), default=None)


def test_an_input_without_a_memory_plan_has_no_dtype():
    graph = json.loads(sample(f"{PROFILE}.json").read_text())["graph_exec"]
    plans = {key: var["mem_plan"] for key, var in graph["var"].items() if var["mem_plan"]}
    floats = {key for key, plan in plans.items() if plan["layout"]["dtype"] == "Float32"}
    wanted = {key for key, node in graph["operator"].items() if floats & set(node["input"])}
    rows = run("--input-dtype", "Float32", "-t", "0", "--json").json["device"]
    assert {row["id"] for row in rows} == wanted != set()


def test_copy_time_without_copies_is_unknown():
    lines = run("--copy-time", "--print-only", "summary").out.splitlines()
    assert lines[3:5] == ["copy time          N/A", "copy wait time     N/A"]


def test_groups_without_a_way_to_aggregate_are_wrong_usage():
    outcome = run("--aggregate-by", "type")
    assert outcome.status == 2
    assert "needs --aggregate" in outcome.err


def test_the_plain_dump_of_groups_has_their_counts():
    flags = "--aggregate-by type --aggregate sum --dump-only-opr --print-only device -t 2"
    assert run(*flags.split()).out == "ConvolutionBackwardFilter 2 N/A\nBatchNormBackward 1 N/A\n"


def profile():
    def node(name, kind):
        return {"name": name, "type": kind, "input": ["10"], "output": ["11"]}

    def timing(start, kern, end):
        return {"start": start, "kern": kern, "end": end}

    layout = {"dtype": "Float32", "shape": [4, 2], "stride": [1, 4]}
    return {
        "profiler": {
            "host": {"1": {"main": timing(0, 0, 0.25)}},
            "device": {
                "1": {"gpu0": timing(0, 0.5, 1), "gpu1": timing(0, 0.25, 2)},
                "2": {"gpu0": timing(2, 2.5, 3)},
                "3": {"gpu0": timing(3, 3.25, 5)},
            },
            "opr_footprint": {
                "1": {"computation": 64, "memory": 32, "in_shapes": [[4]], "out_shapes": [[4, 2]]}
            },
        },
        "graph_exec": {
            "var": {"10": {"mem_plan": None}, "11": {"mem_plan": {"layout": layout}}},
            "operator": {
                "1": node("net.fc.mul", "MatrixMul"),
                "2": node("copy(a)[2]", "Copy"),
                "3": node("copy(b)[3]", "Copy"),
                "4": node("untimed", "ImmutableTensor"),
            },
        },
    }


@pytest.fixture
def write(tmp_path):
    def written(document):
        (tmp_path / "profile").write_text(json.dumps(document))
        return tmp_path / "profile"

    return written


def test_a_row_has_the_nodes_figures_and_ties_keep_the_files_order(write):
    first, second, third = ops(write(profile())).device
    assert (first.id, second.id, third.id) == ("1", "3", "2")
    assert (first.time, first.flops, first.bandwidth, first.scope) == (2, 32, 16, "net/fc")
    assert (first.out_shapes, first.out_layouts) == (((4, 2),), ((1, 4),))
    assert (second.memory, second.bandwidth, second.in_shapes) == (None, None, None)


def test_copy_time_has_totals_and_means(write):
    lines = cli("ops", write(profile()), "--copy-time", "--print-only", "summary").out.splitlines()
    assert lines[3] == "copy time          tot=3.0000 avg=1.5000"
    assert lines[4] == "copy wait time     tot=0.7500 avg=0.3750"


@pytest.mark.parametrize(
    "flags", ["-t 1 --order-by +time", "-t1 --order-by=+time", "--top=1 --order +time --show"]
)
def test_flags_are_taken_as_argparse_takes_them(write, flags):
    rows = cli("ops", write(profile()), *flags.split(), "--json").json["device"]
    assert [row["id"] for row in rows] == ["2"]


def test_the_wiki_table_has_bars(write):
    lines = cli("ops", write(profile()), "--wiki", "--print-only", "device").out.splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in lines[2:])
    assert [len(row[header.index("time bar")]) for row in rows] == [15, 15, 7]


def damaged(path, value):
    document = parent = profile()
    *keys, last = path.split("/")
    for key in keys:
        parent = parent[key]
    parent[last] = value
    if value is ...:
        del parent[last]
    return document


@pytest.mark.parametrize(
    ("path", "value", "anomalies", "times"),
    [
        ("profiler/opr_footprint", ..., {}, [2, 2, 1]),
        ("profiler/host", ..., {"missing_section": 1}, [2, 2, 1]),
        ("profiler/device", None, {"missing_section": 1}, []),
        ("profiler", ..., {"missing_section": 2}, []),
        ("graph_exec/var", ..., {"missing_section": 1}, [2, 2, 1]),
        ("graph_exec/var/10", ..., {"unknown_variable": 3}, [2, 2, 1]),
        ("graph_exec/operator/3", ..., {"unknown_operator": 1}, [2, 1]),
        ("graph_exec/operator/3", 7, {"unreadable_entry": 1}, [2, 2, 1]),
        ("profiler/opr_footprint/1/memory", "much", {"unreadable_entry": 1}, [2, 2, 1]),
        ("profiler/device/3/gpu0/end", 1, {"unreadable_entry": 1}, [2, 1]),
        ("profiler/device/3/gpu0/end", float("nan"), {"unreadable_entry": 1}, [2, 1]),
        ("profiler/device", {"1": {"gpu0": {"start": 1, "kern": 1, "end": 1}}}, {}, [0]),
        ("graph_exec/operator/3/name", "\ud800", {}, [2, 2, 1]),
    ],
)
def test_a_gap_in_the_profile_is_counted_and_the_rest_is_read(write, path, value, anomalies, times):
    file = write(damaged(path, value))
    document = cli("ops", file, "--json").json
    assert document["anomalies"] == anomalies
    assert [row["time"] for row in document["device"]] == times
    for form in ("--show-host", "--wiki", "--csv", "--dump-only-opr", "--copy-time"):
        assert cli("ops", file, form).status == 0
    assert cli("ops", file, "--strict").status == bool(anomalies)


def test_a_profile_without_its_graph_is_refused_in_one_line(write):
    assert "without graph_exec.operator" in cli("ops", write(damaged("graph_exec", ...))).error


def test_a_cut_profile_is_refused_in_one_line(write):
    file = write(profile())
    file.write_bytes(file.read_bytes()[:-40])
    assert "cut or damaged" in cli("ops", file).error


def test_the_rows_survive_our_log(write, tmp_path):
    file = write(profile())
    assert "streamprof ops" in check_reader(file, tmp_path)["notes"][0]
    assert ops(tmp_path / "exported") == ops(file)
