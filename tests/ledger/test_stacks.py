"""Which frame a stack is blamed on."""

import pytest

from streamprof.events import Frame, Stack, TensorProduce
from streamprof.events.frames import allocation_name, origin
from streamprof.ledger import stacks
from tests.support import snapshot_of

USER = Frame("forward", "/src/model.py", 12)
TORCH = Frame("forward", "/env/lib/python3.11/site-packages/torch/nn/modules/linear.py", 125)
LIBRARY = Frame("attend", "/env/lib/python3.11/site-packages/transformers/llama.py", 300)
UNWIND = Frame("torch::unwind::unwind()", "??")
EMPTY = Frame("at::_ops::empty_memory_format::call(c10::ArrayRef<c10::SymInt>)", "??")
MUL = Frame("at::_ops::mul_Tensor::call(at::Tensor const&, at::Tensor const&)", "??")
NODE = Frame("torch::autograd::generated::MulBackward0::apply(std::vector<at::Tensor>&&)", "??")


def peak_with(*all_frames):
    events = [Stack(n, tuple(frames)) for n, frames in enumerate(all_frames)]
    events += [TensorProduce(0, n, 8, stack=n) for n in range(len(all_frames))]
    return snapshot_of(events)


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("/home/a/torch/train.py", "user"),
        ("/home/a/project/lib/data.py", "user"),
        ("train.py", "user"),
        ("C:\\work\\lib\\model.py", "user"),
        ("/tmp/ipykernel_41/77.py", "user"),
        ("<ipython-input-3-ab>", "user"),
        ("/usr/lib/python3/dist-packages/einops/einops.py", "library"),
        ("C:\\work\\.venv\\Lib\\site-packages\\peft\\lora.py", "library"),
        ("transformers/trainer.py", "library"),
        ("C:\\work\\.venv\\lib\\site-packages\\torch\\storage.py", "framework"),
        ("C:\\Python310\\lib\\copy.py", "framework"),
        ("/opt/conda/lib/python3.11/threading.py", "framework"),
        ("/code/pytorch/torch/nn/functional.py", "framework"),
        ("torch/nn/modules/module.py", "framework"),
        ("threading.py", "framework"),
        ("/tmp/torchinductor_a/xy/cxy.py", "framework"),
        ("<frozen runpy>", "framework"),
        ("<eval_with_key>.4", "framework"),
        ("/pytorch/c10/cuda/CUDACachingAllocator.cpp", "native"),
        ("??", "native"),
        ("", "native"),
    ],
)
def test_a_frames_origin_is_told_from_its_path(file, expected):
    assert origin(Frame("f", file, 1)) == expected


@pytest.mark.parametrize(
    ("frames", "line", "name"),
    [
        ([UNWIND, EMPTY, MUL, TORCH, LIBRARY, USER], "/src/model.py:12 (forward)", "aten::mul"),
        ([TORCH, LIBRARY], f"{LIBRARY.file}:300 (attend)", "linear.forward"),
        ([UNWIND, TORCH], f"{TORCH.file}:125 (forward)", "linear.forward"),
        ([UNWIND, MUL, NODE], "MulBackward0 (autograd)", "MulBackward0"),
        ([MUL, NODE, TORCH, USER], "MulBackward0 (autograd)", "MulBackward0"),
        ([MUL, USER, NODE], "/src/model.py:12 (forward)", "aten::mul"),
        ([Frame("MeanBackward0::apply", "??")], "MeanBackward0 (autograd)", "MeanBackward0"),
        ([UNWIND, EMPTY, MUL], "aten::mul", "aten::mul"),
        ([UNWIND, Frame("grow", "engine.cc", 4)], "engine.cc:4 (grow)", None),
        ([], "", None),
    ],
)
def test_a_stack_blames_its_most_telling_frame(frames, line, name):
    assert peak_with(frames).devices["cpu"].peak.by_line == {line: 8}
    assert allocation_name(frames) == name


def test_a_snapshot_holds_only_the_stacks_that_it_cites():
    result = snapshot_of([Stack(1, (USER,)), Stack(2, (TORCH,)), TensorProduce(0, 1, 8, stack=2)])
    assert result.stacks == {"2": (TORCH,)}


def test_beyond_the_limits_stacks_keep_their_line_and_then_are_folded(monkeypatch):
    monkeypatch.setattr(stacks, "MAX_KEPT_FRAMES", 2)
    monkeypatch.setattr(stacks, "MAX_STACKS", 2)
    result = peak_with(*[[TORCH, USER]] * 3)
    assert result.stacks == {"0": (TORCH, USER), "1": (USER,)}
    assert result.devices["cpu"].peak.by_line == {"/src/model.py:12 (forward)": 16, "(other)": 8}
    assert len(result.notes) == 2


def test_a_very_deep_stack_keeps_the_users_frame():
    assert peak_with([*[TORCH] * 2000, USER]).stacks["0"] == (*[TORCH] * stacks.MAX_DEPTH, USER)
