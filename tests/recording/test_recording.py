"""What a recording holds."""

import json
import sys

import pytest

from streamprof.base.errors import OutputError
from streamprof.recording import record, scope, step
from tests.recording.recorded import Log, Transformer, convnet, nn, torch, train
from tests.support import cli, wait_for


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def profiler_peak(work, folder):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    profile.export_chrome_trace(str(folder / "trace.json"))
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    memory = [event["args"] for event in events if event["name"] == "[memory]"]
    first = min((e for e in events if e["name"] == "[memory]"), key=lambda e: e["ts"])["args"]
    return max(m["Total Allocated"] for m in memory) - (first["Total Allocated"] - first["Bytes"])


@pytest.mark.parametrize("build", [Transformer, convnet])
def test_the_peak_is_within_one_percent_of_the_profilers(build, path):
    def work():
        train(build(), steps=2, batch=32)

    with record(path):
        work()
    peak = Log(path).cpu["peak"]
    expected = profiler_peak(work, path.parent)
    assert peak["bytes"] - peak["preexisting_bytes"] == pytest.approx(expected, rel=0.01)


def test_a_storage_is_one_tensor_until_its_last_view_dies(path):
    with record(path):
        base, line = torch.ones(4, 8, dtype=torch.float16), sys._getframe().f_lineno
        view = base.t()[1:].add_(1)
        del base
        other = torch.zeros(5)
        del view
    first, second = Log(path).born
    assert (first["size"], first["shape"], first["dtype"]) == (64, [4, 8], "float16")
    assert (first["op"], first["line"]) == ("aten::ones", (__file__, line))
    assert second["addr"] == other.data_ptr()
    assert first["born"] < second["born"] < first["freed"]
    assert "freed" not in second


def test_scopes_are_module_paths_in_the_forward_and_the_backward_pass(path):
    with record(path):
        train(Transformer(), steps=1)
    born = Log(path).born
    forward = {t["scope"] for t in born if t["category"] == "activation"}
    assert {"embed", "encoder/layers.1/self_attn", "encoder/layers.0/linear1", "head"} <= forward
    (weight,) = [t for t in born if t["name"] == "encoder.layers.1.linear2.weight.grad"]
    assert weight["scope"] == "backward/encoder/layers.1/linear2"
    assert weight["line"] == next(t["line"] for t in born if t["scope"] == "head")


def test_each_role_has_its_category_and_parameters_have_their_names(path):
    with record(path):
        model = convnet()
        optimizer = train(model, steps=2)
    live = {t["name"]: (t["category"], t["size"]) for t in Log(path).born if "freed" not in t}
    expected = {name: ("buffer", buffer.nbytes) for name, buffer in model.named_buffers()}
    for name, parameter in model.named_parameters():
        expected[name] = ("parameter", parameter.nbytes)
        expected[f"{name}.grad"] = ("gradient", parameter.nbytes)
        for key, state in optimizer.state[parameter].items():
            expected[f"{name}.{key}"] = ("optimizer", state.nbytes)
    assert live == expected


def test_a_part_called_without_its_model_keeps_its_path(path):
    model = Transformer()
    with record(path):
        late = nn.ModuleDict({"student": Transformer()})
        late["student"].encoder.layers[1].linear1(torch.ones(64))
        model.head(torch.ones(64))
    scopes = {t["scope"] for t in Log(path).born}
    assert scopes == {"", "ModuleDict.student/encoder/layers.1/linear1", "head"}


def test_two_models_with_the_same_names_are_told_apart(path):
    with record(path):
        models = [Transformer() for _ in range(3)]
        for model in models:
            model.head(torch.ones(64))
    born = Log(path).born
    assert {t["scope"] for t in born} == {"", "head", "Transformer_2/head", "Transformer_3/head"}
    assert [t["name"] for t in born].count("head.bias") == 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_activations_under_backward(path, reentrant):
    from torch.utils.checkpoint import checkpoint

    with record(path):
        model = Transformer()
        hidden = model.embed(torch.zeros(2, 4, dtype=torch.long))
        checkpoint(model.encoder, hidden, use_reentrant=reentrant).sum().backward()
    place = "backward/encoder/layers.0/linear1"
    assert {t["category"] for t in Log(path).born if t["scope"] == place} == {
        "activation",
        "gradient",
        "temporary",
    }


def test_older_tensors_are_counted_and_marked_even_inside_a_graph(path):
    layer = nn.Linear(13, 7)
    loss = layer(torch.ones(11, 13)).exp().sum()  # only the graph holds the 11 x 7 result
    untouched = torch.ones(1234)[5:]
    with record(path):
        loss.backward()
    log = Log(path)
    older = {t["addr"]: t for t in log.tensors if t.get("preexisting")}
    assert older[untouched.untyped_storage().data_ptr()]["shape"] == [1234]
    assert older[layer.weight.data_ptr()]["category"] == "parameter"
    assert [11, 7] in [t["shape"] for t in older.values()]
    assert all("op" in tensor for tensor in log.born)


def test_the_last_use_counts_reads_through_views_and_in_the_backward_pass(path):
    with record(path):
        step()
        leaf = torch.ones(3, requires_grad=True)
        saved, viewed, idle = leaf.exp(), torch.ones(5), torch.ones(7)
        loss = saved.sum()
        step()
        viewed[1:].sum()
        idle.view(7, 1)
        step()
        loss.backward()
    by_address = {t["addr"]: t for t in Log(path).born if "freed" not in t}
    used = [by_address[t.data_ptr()].get("used_in_step") for t in (saved, viewed, idle)]
    assert used == [2, 1, None]


def test_resizing_shows_whether_or_not_an_operator_does_it(path):
    with record(path):
        tensor = torch.empty(0)
        torch.ones(10, out=tensor)
        tensor.resize_(100)
        tensor.untyped_storage().resize_(0)
        tensor.untyped_storage().resize_(48)
    assert [(t["size"], "freed" in t) for t in Log(path).born] == [
        (40, True),
        (400, True),
        (48, False),
    ]
    assert "resize_" not in vars(torch.UntypedStorage)


def test_operators_are_logged_with_shapes_and_times(path):
    with record(path):
        torch.ones(2, 3) @ torch.ones(3, 5)
    (product,) = [r for r in Log(path).of("operator") if r["name"] == "aten::mm"]
    assert (product["input_shapes"], product["output_shapes"]) == ([[2, 3], [3, 5]], [[2, 5]])
    assert product["host_ns"] > 0


def test_each_optimizer_step_is_one_step_and_the_session_is_whole(path):
    with record(path, hparams={"lr": 0.5}, name="demo"):
        train(convnet(), steps=3)
    log = Log(path)
    assert log.steps == [0, 1, 2]
    assert [r["ev"] for r in (*log.records[:2], log.records[-1])] == [
        "header",
        "session_start",
        "session_end",
    ]
    session = log.snapshot["session"]
    assert (session["hparams"], session["status"]) == ({"lr": 0.5}, "success")
    assert not [note for note in log.snapshot["notes"] if "backwards" in note]


def test_two_optimizers_in_one_iteration_make_one_step(path):
    weights = [torch.ones(2, requires_grad=True) for _ in range(2)]
    first, second = (torch.optim.SGD([weight], lr=0.1) for weight in weights)
    with record(path):
        for optimizers in [(first, second)] * 3 + [(second,)] * 4:
            sum(weights).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
    # The second one takes over after the first has fallen silent.
    assert Log(path).steps[:4] == [0, 1, 2, 3]
    assert len(Log(path).steps) in (6, 7)


def test_explicit_steps_replace_the_optimizers(path):
    model = convnet()
    with record(path):
        for number in (None, None, 10, None):
            step(number)
            train(model, steps=2, batch=2)
    assert Log(path).steps == [0, 1, 10, 11]


def test_users_scopes_nest_with_modules_and_close_on_exceptions(path):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.Tanh()

        def forward(self, x):
            with scope("inner"):
                return self.act(x)

    with record(path):
        model = nn.ModuleDict({"a": Block()})
        with pytest.raises(TypeError), scope("data"):
            model["a"](torch.ones(2), "one too many")
        with scope("eval"):
            model["a"](torch.ones(3))
        torch.ones(4)
    scopes = [t["scope"] for t in Log(path).born]
    assert scopes == ["data", "eval", "eval/ModuleDict.a/inner/act", ""]


def test_step_and_scope_are_idle_without_a_recording():
    step()
    with scope("anything"):
        assert torch._C._len_torch_dispatch_stack() == 0


def test_a_window_records_its_steps_only_and_detaches_outside(path):
    attached = []
    with record(path, steps=range(2, 4)):
        model = convnet()
        model.register_forward_hook(
            lambda *_: attached.append(torch._C._len_torch_dispatch_stack())
        )
        train(model, steps=6, batch=2)
    log = Log(path)
    assert attached == [0, 0, 1, 1, 0, 0]
    assert log.steps == [2, 3]
    weight = next(t for t in log.tensors if t["addr"] == model[0].weight.data_ptr())
    assert weight["preexisting"]
    assert "Only steps 2 to 3 were recorded." in log.snapshot["notes"]


@pytest.mark.parametrize("window", [range(2), range(1, 3), range(1, 9)])
def test_a_window_may_open_or_close_inside_inference_mode(path, window):
    with record(path, steps=window):
        for _ in range(2):
            with torch.inference_mode():
                for _ in range(2):
                    step()
                    torch.ones(3)
            assert torch.zeros(2).sum() == 0
    assert len([t for t in Log(path).born if t["size"] == 12]) == len(set(window) & {0, 1, 2, 3})
    assert torch._C._len_torch_dispatch_stack() == 0
    assert torch.ones(2).sum() == 2


def test_a_window_that_never_opens_is_warned_of(path, capsys):
    with record(path, steps=range(5, 6)):
        torch.ones(3)
    assert "before step 5" in capsys.readouterr().err
    assert Log(path).tensors == []


@pytest.mark.parametrize("steps", [0, range(3, 3), range(0, 9, 2), range(-1, 2), (1, 2)])
def test_a_window_must_be_consecutive_steps(path, steps):
    with pytest.raises(ValueError, match="consecutive"):
        record(path, steps=steps)


def test_a_failed_allocation_is_logged_once_and_raised_again(path):
    with pytest.raises(RuntimeError, match="allocate"), record(path), scope("huge"):
        torch.empty(2**60, dtype=torch.uint8)
    log = Log(path)
    (failure,) = log.of("oom")
    assert failure["size"] == 2**60
    assert log.cpu["ooms"][0]["scope"] == "huge"
    assert log.snapshot["session"]["status"] == "failure"


def test_the_input_of_a_failed_operator_is_logged_though_nobody_saw_its_birth(path):
    with record(path):
        with torch._C._DisableTorchDispatch():
            unseen = torch.ones(1000)
        with pytest.raises(RuntimeError, match="allocate"):
            unseen.repeat(2**48)
    kinds = [(r["ev"], r.get("size")) for r in Log(path).records]
    assert kinds.index(("produce", 4000)) < kinds.index(("oom", 4000 * 2**48))


def test_operators_that_only_look_as_if_they_worked_in_place_have_their_results_logged(path):
    numbers, sparse = torch.arange(100), torch.eye(10).to_sparse()
    other = torch.eye(10).flip(0).to_sparse()
    with record(path):
        torch.ops.aten.__lshift__(numbers, 1)
        sparse.add_(other)
    made = [(tensor["op"], tensor["size"]) for tensor in Log(path).born]
    assert made == [("aten::__lshift__", 800), ("aten::add_", 2 * 20 * 8), ("aten::add_", 20 * 4)]


def test_another_error_is_no_failed_allocation(path):
    with pytest.raises(RuntimeError, match="size"), record(path):
        torch.ones(2) + torch.ones(3)
    assert Log(path).of("oom") == []


def test_a_release_reaches_the_log_while_the_program_pauses(path):
    with record(path):
        torch.ones(1000)
        wait_for(lambda: '"release"' in path.read_text().splitlines()[-1])


def test_an_existing_log_is_kept_without_force(path):
    path.write_text("precious")
    with pytest.raises(OutputError, match="force"):
        record(path).start()
    assert path.read_text() == "precious"
    recording = record(path, force=True).start()
    recording.stop()
    recording.stop()
    assert cli("replay", path, "--json").json["session"]["status"] == "success"


def test_recordings_may_nest(path):
    inner = path.with_name("inner.jsonl")
    with record(path):
        torch.ones(1)
        with record(inner), scope("both"):
            torch.ones(2)
    assert [(t["size"], t["scope"]) for t in Log(path).born] == [(4, ""), (8, "both")]
    assert [(t["size"], t["scope"]) for t in Log(inner).born] == [(8, "both")]
