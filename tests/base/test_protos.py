import pytest

from streamprof.base.protos import message_classes

FIELDS = {
    "Plot": ["string title = 1", "repeated int32 ticks = 2", "map<string, Point> named_marks = 3"],
    "Point": [
        "oneof colour: int32 number = 1",
        "oneof colour: string word = 2",
        "optional int32 x = 3",
        "Kind kind = 4",
    ],
}


def classes():
    return message_classes("example", FIELDS, {"Kind": ["PLAIN", "BOLD"]})


def test_a_described_message_has_protobufs_wire_form():
    plot = classes()["Plot"](title="a", ticks=[1, 300])
    plot.named_marks["k"].kind = 1
    wire = bytes.fromhex("0a0161 120301ac02 1a07 0a016b 1202 2001")
    assert plot.SerializeToString() == wire


def test_oneof_and_optional_fields_keep_their_zeros():
    point = classes()["Point"](word="red", x=0)
    point.number = 0
    assert point.SerializeToString() == bytes.fromhex("0800 1800")


def test_two_descriptions_of_one_name_do_not_clash():
    other = message_classes("example", {"Plot": ["int32 title = 1"]})
    assert (other["Plot"](title=1).title, classes()["Plot"](title="a").title) == (1, "a")


def test_a_mistyped_declaration_is_refused():
    with pytest.raises(ValueError, match="not a field declaration"):
        message_classes("example", {"Plot": ["string title"]})
