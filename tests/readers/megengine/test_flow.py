import re
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamprof import Collector, replay
from streamprof.readers.megengine import rects
from tests.support import check_reader, cli, expected, sample, write_log

SAMPLES = ["convnet", "convnet_host", "convnet_dtr"]
DOCTYPE = '<!DOCTYPE svg PUBLIC "-//W3C//DTD SVG 1.1//EN" "svg11.dtd">'


def rect(low, size, start, end, name="x", layout="", extra=""):
    erased = "" if end is None else f' tag:erased="{f"{end}ns " if end else ""}"'
    return (
        f'<rect x="0" fill="#CCCCCC" tag:type="tensor" tag:name="{name}" tag:address="{low:#x}" '
        f'tag:size="{size}B " tag:layout="{layout}" tag:produced="{f"{start}ns " if start else ""}"'
        f"{erased}{extra}>\n</rect>\n"
    )


def picture(folder, *parts, doctype=DOCTYPE):
    path = folder / "picture"
    path.write_bytes(
        f'<?xml version="1.0" encoding="UTF-8"?>\n{doctype}\n'
        '<svg xmlns="http://www.w3.org/2000/svg" xmlns:tag="https://megengine.org.cn" width="1">\n'
        f'<rect x="0" y="0" fill="blue">\n</rect>\n{"".join(parts)}</svg>\n'.encode()
    )
    return path


def chunks(path):
    return sorted(
        (*map(int, chunk["address"]), *map(int, chunk["time"]), chunk["name"], chunk["layout"])
        for chunk in cli("flow", path, "--json").json
    )


def only_device(path):
    (device,) = replay(path).devices.values()
    return device


@pytest.mark.parametrize("name", SAMPLES)
def test_a_real_picture_gives_its_chunks_and_the_peak_of_their_union(name, tmp_path):
    path, answers = (
        sample(f"megengine/{name}.memory_flow.svg"),
        expected(f"megengine/{name}.memory_flow"),
    )

    def as_chunk(c):
        dims = ",".join(map("{}({})".format, c["shape"], c["strides"]))
        span = c["address"], c["address"] + c["size"]
        return (*span, c["produced_ns"], c["erased_ns"], c["name"], f"{{{dims} {c['dtype']}}}")

    assert chunks(path) == sorted(map(as_chunk, answers["chunks"]))
    snapshot = check_reader(path, tmp_path)
    peak, union = snapshot["devices"]["device"]["peak"], answers["derived"]["peak_address_union"]
    assert (peak["bytes"], peak["t"]) == (union["bytes"], union["at_ns"])
    assert snapshot["anomalies"] == {}


def test_scopes_from_names_equal_those_of_the_timeline():
    def origins(suffix):
        found, collector = {}, Collector()

        def note(tensor):
            found[tensor.name] = (tensor.scope, tensor.event.op, tensor.event.preexisting)

        collector.live.birth_watchers.append(note)
        replay(sample(f"megengine/convnet_host.{suffix}"), collector)
        return found

    from_picture = origins("memory_flow.svg")
    assert len(from_picture) > 100
    assert from_picture.items() <= origins("chrome_timeline.json").items()


@given(st.lists(st.tuples(*[st.integers(0, 12)] * 4), min_size=1, max_size=14))
def test_live_bytes_are_always_the_union_of_the_live_ranges(tmp_path_factory, drawn):
    ranges = [(low, low + size + 1, start, start + life) for low, size, start, life in drawn]
    path = picture(
        tmp_path_factory.mktemp("union"),
        *(rect(low, high - low, start, end) for low, high, start, end in ranges),
    )
    union = [
        len({a for low, high, start, end in ranges if start <= t < end for a in range(low, high)})
        for t in range(25)
    ]
    snapshot = replay(path)
    (device,) = snapshot.devices.values()
    assert (device.peak.bytes, device.live_bytes, snapshot.anomalies) == (max(union), 0, {})
    middle = ranges[0][2]
    assert replay(path, until=middle).devices["device"].live_bytes == union[middle]
    assert [chunk[:4] for chunk in chunks(path)] == sorted(ranges)


def test_bytes_that_a_view_keeps_alive_stay_with_the_first_holder(tmp_path):
    path = picture(
        tmp_path,
        rect(500, 1000, 6, 7, "net.late.ADD:0", extra=' tag:group="3"'),
        rect(100, 40, 2, 9, "net.view.Reshape:0", extra=' tag:group="2"'),
        rect(100, 100, 1, 5, "net[1].base.MUL:0", extra=' tag:group="1"'),
    )
    assert only_device(path).peak.by_scope == {"net/late": 1000, "net/base": 40}


def test_a_negative_stride_keeps_its_chunk_in_place(tmp_path):
    layout = "{4(-1) Float32}"
    assert chunks(picture(tmp_path, rect(64, 16, 1, 2, "x", layout))) == [
        (64, 80, 1, 2, "x", layout)
    ]


@pytest.mark.parametrize("dtype", ["QuantizedS8", "Quantized4Asymm", "BFloat16", "Byte", "Bool"])
def test_a_layout_keeps_its_spelling(tmp_path, dtype):
    layout = f"{{2(8),8(1) {dtype}}}"
    assert chunks(picture(tmp_path, rect(0, 16, 1, 2, layout=layout)))[0][-1] == layout


@pytest.mark.parametrize(
    "name",
    ["a&b", "a&amp;b", "<lambda>", 'say "hi"', 'x" y="z', '"><rect ', "</svg>", "模型", "<!--"],
)
def test_a_name_is_taken_as_megengine_wrote_it(tmp_path, name):
    path = picture(tmp_path, rect(0, 8, 1, 2, name), rect(8, 8, 1, 2, "-->"))
    assert [chunk[4] for chunk in chunks(path)] == [name, "-->"]
    assert replay(path).anomalies == {}


def test_entities_are_never_expanded(tmp_path):
    (tmp_path / "private").write_text("private text")
    entities = f'<!ENTITY file SYSTEM "{(tmp_path / "private").as_uri()}"><!ENTITY word "long">'
    path = picture(
        tmp_path, rect(0, 8, 1, 2, "&file;&word;"), doctype=f"<!DOCTYPE svg [{entities}]>"
    )
    assert chunks(path)[0][4] == "&file;&word;"


def test_a_picture_that_an_xml_tool_saved_again_reads_the_same(tmp_path):
    path = picture(tmp_path, rect(0, 8, 1, 2, "a&amp;b"))
    ElementTree.parse(path).write(path)
    assert chunks(path) == [(0, 8, 1, 2, "a&b", "")]


@pytest.mark.parametrize("end", [None, 0, 3])
def test_a_chunk_without_an_end_stays_live(tmp_path, end):
    path = picture(tmp_path, rect(0, 8, 5, end), rect(8, 4, 6, 9))
    assert [chunk[:4] for chunk in chunks(path)] == [(0, 8, 5, 9), (8, 12, 6, 9)]
    device = only_device(path)
    assert (device.peak.bytes, device.live_bytes) == (12, 8)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ("0x10", "nowhere"),
        ("8B ", "8 bytes"),
        ("8B ", ""),
        ("1ns ", "1.5ns"),
        (" tag:size", " size"),
    ],
)
def test_an_unreadable_rect_is_counted(tmp_path, good, bad):
    snapshot = replay(picture(tmp_path, rect(16, 8, 1, 2).replace(good, bad), rect(0, 4, 1, 2)))
    assert (snapshot.anomalies, snapshot.complete) == ({"unreadable_chunk": 1}, False)
    assert snapshot.devices["device"].peak.bytes == 4


def test_a_cut_picture_is_incomplete(tmp_path):
    path = picture(tmp_path, rect(0, 4, 1, 2), rect(16, 8, 1, 2))
    path.write_bytes(path.read_bytes()[:-50])
    snapshot = replay(path)
    assert (snapshot.anomalies, snapshot.complete) == ({"cut_picture": 1}, False)


def test_a_picture_without_tensors_is_refused_in_one_line(tmp_path):
    assert "without a readable tensor" in cli("replay", picture(tmp_path)).error


def test_rects_are_found_across_the_ends_of_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(rects, "MAX_ELEMENT", 400)
    path = picture(tmp_path, *(rect(n, 1, 1, 2, "é" * 50) for n in range(4000)))
    peak = only_device(path).peak
    assert (peak.bytes, peak.count) == (4000, 4000)


def test_our_own_picture_reads_back(tmp_path):
    log = write_log(
        tmp_path / "log",
        [
            {"ev": "scope", "t": 0, "name": "a&b"},
            {"ev": "produce", "t": 1, "id": 1, "size": 64, "addr": 4096, "name": '<w"&amp;>'},
            {"ev": "produce", "t": 2, "id": 2, "size": 8, "device": "cuda:0"},
            {"ev": "produce", "t": 3, "id": 3, "dtype": "int8", "shape": [4], "addr": 64},
            {"ev": "release", "t": 4, "id": 2},
            {"ev": "scope_finish", "t": 9, "name": "a&b"},
        ],
    )
    drawn = tmp_path / "flow.svg"
    assert cli("flow", log, "-o", drawn).status == 0
    assert chunks(drawn) == chunks(log)
    peaks = {name: device.peak.by_scope for name, device in replay(drawn).devices.items()}
    assert peaks == {"cpu": {"a&b": 68}, "cuda:0": {"a&b": 8}}

    drawn.write_bytes(re.sub(rb'tag:folded="0"', b'tag:folded="7"', drawn.read_bytes()))
    assert replay(drawn).anomalies == {"folded_chunk": 7}
