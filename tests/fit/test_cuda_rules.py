"""Each rule of CUDA, against arithmetic. The snippets assert inside the dry run."""

import pytest

import streamprof
from tests.fit.conftest import CUBLAS, MIB

HELPERS = """
held = lambda: torch.cuda.memory_stats()["requested_bytes.all.current"]
rand = lambda *shape, **options: torch.randn(*shape, device="cuda", **options)
MIB = 2**20
def kernel(q, k=None, **options):
    k = q if k is None else k
    node = F.scaled_dot_product_attention(q.requires_grad_(), k, k, **options).grad_fn
    while "Slice" in node.name() or "Squeeze" in node.name():
        node = node.next_functions[0][0]
    return next((name for name in ("Flash", "Efficient", "Cudnn") if name in node.name()), "math")
"""


def test_every_patch_finds_its_target(dry, libraries):
    dry("""
        import accelerate.commands.launch, huggingface_hub.hf_api, lightning, peft
        import pytorch_lightning, safetensors.torch, torch.nested._internal.sdpa, torch.onnx
        import torch.distributed.checkpoint, torch.distributed.launcher.api
        from transformers import Trainer
        from streamprof.fit import patching
        unpatched = [name for name in patching._waiting if name.partition(".")[0] in sys.modules]
        assert not unpatched, unpatched
    """)


def test_every_rule_names_an_operator(dry):
    dry("""
        from streamprof.fit.cuda import in_place, kernels, scratch
        from streamprof.fit.fake import layouts
        tables = scratch.RULES, kernels._USE_CUBLAS, in_place._SCATTERS, layouts._CORRECTIONS
        for name in set().union(*tables, layouts._OWN_RULES):
            getattr(torch.ops.aten, name)
    """)


def test_the_script_sees_a_gpu(dry):
    dry("""
        import copy, pickle
        gpu, host = torch.device("cuda:0"), torch.arange(4)
        assert torch.cuda.is_available() and torch.cuda.device_count() == 1
        assert "A100" in torch.cuda.get_device_name() and torch.cuda.is_bf16_supported()
        assert torch.accelerator.current_accelerator().type == "cuda" and torch.device(0) == gpu
        x = host.cuda()
        for made in (
            x, host.to("cuda"), host.to(0), host.to(x), host.type_as(x), host.type(x.type()),
            torch.arange(4, device=0), torch.tensor([0, 1, 2, 3], device="cuda"),
            torch.as_tensor(host, device=gpu), x.new_tensor([0, 1, 2, 3]), x.new([0, 1, 2, 3]),
            torch.cuda.LongTensor([0, 1, 2, 3]), copy.deepcopy(x), pickle.loads(pickle.dumps(x)),
        ):
            assert (made.device, made.is_cuda, made.tolist()) == (gpu, True, [0, 1, 2, 3])
        assert x.to("cuda") is x and x.cpu().is_cpu and x.cpu().numpy().sum() == 6
        assert repr(x) == "tensor([0, 1, 2, 3], device='cuda:0')"
        assert nn.LazyLinear(2).to(0)(torch.ones(3).cuda()).is_cuda
        torch.randn(2, device="cuda", generator=torch.Generator("cuda").manual_seed(1))
        with torch.device("cuda"), torch.random.fork_rng(), torch.backends.cudnn.flags():
            assert nn.Linear(2, 2).weight.is_cuda and torch.tensor(1).is_cuda
    """)


def test_the_script_can_read_and_empty_the_cache(dry):
    dry("""
        x = torch.empty(30 * 2**20, dtype=torch.uint8, device="cuda")
        assert torch.cuda.memory_allocated() == torch.cuda.memory_reserved() == x.nbytes
        del x
        with torch.cuda.stream(torch.cuda.Stream()):  # it cannot have the other stream's block
            torch.empty(30 * 2**20, dtype=torch.uint8, device="cuda")
        assert torch.cuda.memory_reserved() == 60 * 2**20
        torch.cuda.empty_cache()
        assert (torch.cuda.memory_reserved(), torch.cuda.max_memory_allocated()) == (0, 30 * 2**20)
        assert "Allocated memory" in torch.cuda.memory_summary()
    """)


def test_autocast_covers_the_operators_that_pytorch_registers_for_cuda(dry):
    dry("""
        from streamprof.fit.cuda.autocast import listed
        macros = "LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"
        ours = {operator.name() for macro in macros for operator in listed(macro)}
        theirs = set(torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"))
        # One is banned under autocast, and no script reaches the others here.
        rest = {"aten::binary_cross_entropy", "aten::norm.Scalar", "aten::norm.ScalarOpt_dim"}
        rest |= {"aten::cudnn_convolution", "aten::cudnn_convolution_transpose"}
        theirs.discard("aten::_cudnn_rnn")  # of a CUDA build; recurrent layers have their own rule
        if "aten::linalg_matrix_sqrth" in theirs:  # which the header leaves out
            ours.add("aten::linalg_matrix_sqrth")
            with torch.autocast("cuda"):
                root = torch.ops.aten.linalg_matrix_sqrth(torch.randn(600, 600).half().cuda())
            assert root.dtype is torch.float32
        assert theirs - ours == rest, theirs - ours
    """)


def test_autocast_has_the_dtypes_of_cuda(dry):
    dry(HELPERS, """
        torch.set_default_device("cuda")
        x = torch.randn(600, 600)
        with torch.autocast("cuda"):
            y = x @ x
            assert y.dtype == y.relu().dtype == torch.addcmul(y, y, y).dtype == torch.float16
            for z in (y.exp(), y.softmax(0), y.sum(), F.layer_norm(y, (600,)), y.addcmul(x, y)):
                assert z.dtype == torch.float32
            assert (x.cpu() @ x.cpu()).dtype == torch.float32
    """)  # fmt: skip


def test_autocast_keeps_cast_weights_until_it_ends_but_not_in_inference_mode(dry):
    dry(HELPERS, """
        layer, x = nn.Linear(1024, 1024, bias=False).cuda(), rand(8, 1024)
        layer(x)
        before = held()
        for mode, kept in ((torch.no_grad, 2 * MIB), (torch.inference_mode, 0)):
            with mode(), torch.autocast("cuda"):
                layer(x), layer(x)
                assert held() == before + kept
            assert held() == before
    """)  # fmt: skip


def test_attention_takes_the_back_end_of_cuda(dry):
    dry(HELPERS, """
        from torch.nn.attention import SDPBackend, sdpa_kernel
        half = lambda heads=4, head=64: rand(2, heads, 128, head, dtype=torch.bfloat16)
        mask = torch.ones(128, 128, dtype=torch.bool, device="cuda")
        assert kernel(half(), dropout_p=0.1) == kernel(half(head=20)) == "Flash"
        assert kernel(half(), half(2), enable_gqa=True) == "Flash"
        assert kernel(half(), attn_mask=mask) == kernel(half().float()) == "Efficient"
        assert kernel(half(head=512)) == "Efficient"
        grouped, unbatched = ("Efficient", "Flash") if torch.__version__ >= "2.14" else ["math"] * 2
        assert kernel(half().float(), half(2).float(), enable_gqa=True) == grouped
        assert kernel(half(), half(1)) == kernel(half()[0]) == unbatched
        assert kernel(half().double()) == "math"
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH], set_priority=True):
            assert kernel(half()) == "Cudnn"
        with sdpa_kernel(SDPBackend.MATH):
            assert kernel(half()) == "math"
    """)  # fmt: skip


def on_card(name):
    return f"""
        from streamprof.fit.fake.gpu import gpu
        from streamprof.fit.gpu_specs import find_gpu
        gpu.card = find_gpu({name!r})
    """


def test_an_older_card_has_no_flash_attention(dry):
    dry(HELPERS, on_card("T4"), """
        assert kernel(rand(2, 4, 128, 64).half()) == "Efficient"
        assert kernel(rand(2, 4, 128, 64).bfloat16()) == "math"
    """)  # fmt: skip


@pytest.mark.parametrize(
    ("card", "first"),
    [("H100", "Cudnn"), ("B300", "Cudnn"), ("RTX5090", "Flash"), ("MI300X", "Flash")],
)
def test_cudnn_attention_comes_first_on_the_cards_of_data_centres(dry, card, first):
    dry(HELPERS, on_card(card), f"""
        half = lambda head: rand(2, 4, 128, head).half()
        assert kernel(half(64)) == ({first!r} if torch.__version__ >= "2.11" else "Flash")
        assert kernel(half(160)) == kernel(half(20)) == "Flash"
        os.environ["TORCH_CUDNN_SDPA_DEPRIORITIZED"] = "1"
        assert kernel(half(64)) == "Flash"
    """)  # fmt: skip


def test_cudnn_takes_a_mask_with_grouped_heads(dry):
    outcome = dry(HELPERS, on_card("H100"), """
        q, k = (rand(1, n, 8192, 128, dtype=torch.half, requires_grad=True) for n in (32, 8))
        mask = rand(8192, 8192, dtype=torch.half)
        F.scaled_dot_product_attention(q, k, k, mask, enable_gqa=True).sum().backward()
    """)  # fmt: skip
    assert outcome.peak_bytes < 1024 * MIB  # the scores alone would take 8 GiB


@pytest.mark.parametrize(("shared", "extra"), [("0", MIB), ("1", 0)])
def test_cublaslt_may_share_the_workspace_of_cublas(dry, shared, extra):
    dry(HELPERS, f"""
        os.environ["TORCH_CUBLASLT_UNIFIED_WORKSPACE"] = "{shared}"
        F.linear(rand(8, 8), rand(8, 8), rand(8))
        assert held() == {CUBLAS + extra}
    """)  # fmt: skip


@pytest.mark.parametrize(
    ("expression", "saved"),
    [
        ("F.dropout(x)", 1024 * 1024),  # a byte for each element
        ("F.rms_norm(x, (1024,))", 1024 * 4),
        ("F.layer_norm(x, (1024,))", 2 * 1024 * 4),
        ("x.softmax(1, dtype=torch.float32)", 0),
        ("F.scaled_dot_product_attention(*[x.view(1, 16, 1024, 64)] * 3)", 16 * 1024 * 4 + 24),
    ],
)
def test_what_is_saved_beside_the_result(dry, expression, saved):
    outcome = dry(HELPERS, "x = rand(1024, 1024, dtype=torch.half, requires_grad=True)", f"""
        y = {expression}
        assert held() == x.nbytes + y.nbytes + {saved}, held() - x.nbytes - y.nbytes
        assert torch.cuda.memory_stats()["requested_bytes.all.peak"] == held()
        y.backward(y.detach())
    """)  # fmt: skip
    assert outcome.peak_bytes >= 6 * MIB


@pytest.mark.parametrize(("setting", "copies"), [("", 5), ("fused=True", 4)])
def test_adam_copies_all_the_weights_at_once_unless_it_is_fused(dry, setting, copies):
    outcome = dry(f"""
        weights = [torch.zeros(2**20, device="cuda", requires_grad=True) for _ in range(8)]
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        torch.optim.Adam(weights, {setting}).step()
    """)
    assert outcome.peak_bytes // MIB == copies * 32


@pytest.mark.parametrize(
    ("first", "workspace"),
    [("", CUBLAS), ("os.environ['CUBLAS_WORKSPACE_CONFIG'] = ':4096:8'", 32 * MIB)],
)
def test_cublas_keeps_a_workspace_for_each_thread(dry, first, workspace):
    dry(first, HELPERS, f"""
        x = rand(1024, 1024, requires_grad=True)
        (x @ x).sum().backward()
        assert held() == 2 * x.nbytes + 2 * {workspace}
    """)  # fmt: skip


@pytest.mark.parametrize(
    ("loss", "copies"),
    [
        ("(x * 2).sum() + (x * 3).sum()", 3),  # the second gradient is added into the first
        ("x.gather(0, torch.zeros(1, 1, dtype=torch.long).cuda()).sum()", 2),
        ("x.softmax(1).sum()", 4),  # its output, the gradient, and the kernel's product
    ],
)
def test_the_backward_pass_makes_only_the_copies_of_cuda(dry, tmp_path, loss, copies):
    code = HELPERS, "x = rand(1024, 1024, requires_grad=True)", f"({loss}).backward()"
    recorded = dry(*code, log=tmp_path / "log").peak_bytes
    assert recorded // MIB == 4 * copies
    assert dry(*code).peak_bytes == recorded
    assert streamprof.replay(tmp_path / "log").devices["cuda:0"].peak.bytes == recorded


def test_a_bias_gradient_stages_its_sums_as_in_a_real_snapshot(dry):
    outcome = dry("torch.empty(2048, 1024, device='cuda').sum(0)")
    assert outcome.peak_bytes == 8 * MIB + 4096 + 16_777_216


@pytest.mark.parametrize(
    ("layer", "given", "workspace", "reserve"),
    [
        ("nn.LSTM(300, 512, 2)", "x", 180_871_936, 288_358_656),
        ("nn.LSTM(300, 512, 2).eval()", "x", 180_871_936, 0),
        ("nn.GRU(300, 512, 2, dropout=0.5, bidirectional=True)", "x", 411_370_240, 684_851_456),
        ("nn.LSTM(300, 512, 2, bidirectional=True)", "packed", 158_548_224, 150_937_856),
    ],
)
def test_recurrent_layers_take_what_cudnn_asks_for(dry, layer, given, workspace, reserve):
    """The figures are from `cudnnGetRNNTempSpaceSizes` of cuDNN 9.24."""
    dry(HELPERS, f"""
        layer, x = {layer}.cuda(), rand(200, 64, 300)
        packed = nn.utils.rnn.pack_padded_sequence(x, [200] + [50] * 63)
        before = held()
        y, last = layer({given})
        y, last = y.data if {given} is packed else y, last if type(last) is tuple else [last]
        kept = held() - before - y.nbytes - 2 * sum(each.nbytes for each in last)
        peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
        assert abs(kept - {reserve}) < 2 * MIB and abs((peak - held()) / {workspace} - 1) < 0.02
        assert last[0].shape == (2 + 2 * layer.bidirectional, 64, 512)
        if layer.training and {given} is x:
            y.sum().backward()
            assert all(p.grad.shape == p.shape for p in layer.parameters())
    """)  # fmt: skip


def test_the_allocator_has_the_settings_that_the_script_asks_for(dry, tmp_path):
    growing = "for size in (30, 40, 50): torch.empty(size * 2**18, device=0)"
    setting = "os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'expandable_segments:True'"
    assert dry(growing).peak_reserved_bytes == 120 * MIB
    assert dry(setting, growing, log=tmp_path / "log").peak_reserved_bytes == 60 * MIB  # 3 pages
    assert streamprof.replay(tmp_path / "log").devices["cuda:0"].reserved.peak_bytes == 60 * MIB
