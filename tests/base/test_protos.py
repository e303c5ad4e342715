import pytest
from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from streamprof.base.protos import DESCRIPTOR_SET, message_class
from tests.support import ROOT


def test_the_descriptor_set_is_built_from_the_proto_files(tmp_path):
    protoc = pytest.importorskip("grpc_tools.protoc")
    schemas, built = ROOT / "schemas", tmp_path / "built"
    names = sorted(path.name for path in schemas.glob("*.proto"))
    assert protoc.main(["protoc", f"-I{schemas}", f"-o{built}", *names]) == 0
    now, stored = (FileDescriptorSet.FromString(f.read_bytes()) for f in (built, DESCRIPTOR_SET))
    assert now == stored, "build it again, as docs/architecture.md says"


def test_a_message_has_its_wire_form_and_stays_out_of_the_shared_pool():
    tile = message_class("xla.Tile")(dimensions=[1, 300])
    assert tile.SerializeToString() == bytes.fromhex("0a03 01ac02")
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName("streamprof.xla.Tile")
