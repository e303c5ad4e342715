"""What is true, what is guessed, and what is refused."""

import pytest

from tests.fit.conftest import MIB

UNKNOWN = "x = torch.randn(1024, 1024, device='cuda')"


def test_masks_and_counters_are_true_and_need_no_guess(dry):
    outcome = dry(UNKNOWN, """
        lengths = torch.tensor([3, 1000]).cuda()
        mask = torch.arange(1024, device="cuda") < lengths[:, None]
        assert mask.sum().item() == 1003 and x[mask[1]].shape == (1000, 1024)
        x.max(1)
    """)  # fmt: skip
    assert outcome.guesses == []


def test_a_guessed_run_looks_healthy_and_lists_each_line(dry):
    outcome = dry(UNKNOWN, """
        assert [bool(torch.isfinite(x).all()), bool(x.isnan().any())] == [True, False]
        assert x.mean().item() == x.cpu().numpy()[0, 0] == 0.5
    """)  # fmt: skip
    assert {guess.line.partition(":")[2] for guess in outcome.guesses} == {"3", "4"}
    assert not any(guess.changes_size for guess in outcome.guesses)


@pytest.mark.parametrize(
    "check",
    [
        "assert (x > 9).all()",
        "assert not (x < 9).any(), f'{x.shape} is out of range'",
        "assert (x > 9).all().item() and x.min() > 9",
        "assert len(x) < 3 or x.sum() > 9",
        "if (x < 9).any(): raise ValueError('out of range')",
        "if not torch.all(x > 9): print('bad data'); raise SystemExit(1)",
        "if x.min() > 9: x += 1\nelse: raise ValueError",
        "with torch.device('cuda'): assert (x > 9).all()",
        "torch._assert((x > 9).all(), 'out of range')",
        "torch.distributions.Poisson(x.exp(), True).log_prob(x.round())",
        "torch.distributions.OneHotCategorical(None, x, True).log_prob(x.round())",
    ],
)
def test_a_guessed_condition_passes_the_check_that_reads_it(dry, check):
    outcome = dry(UNKNOWN, check, "y = torch.empty(2**28, device='cuda')")
    assert outcome.peak_bytes > 1024 * MIB
    assert outcome.guesses


def test_a_condition_that_is_no_check_keeps_its_likely_value(dry):
    dry(UNKNOWN, """
        class Batches:
            def __next__(self):
                if x.sum() < 9:
                    raise StopIteration
        assert next(Batches(), "ended") == "ended"
        assert ("above" if x.sum() > 9 else "below") == "below"
    """)  # fmt: skip


@pytest.mark.parametrize(
    "name", ["cholesky_ex(x)", "inv_ex(x)", "solve_ex(x, x)", "lu_factor_ex(x)"]
)
def test_a_factorization_succeeds(dry, name):
    dry(UNKNOWN, f"""
        info = torch.linalg.{name}.info
        assert [info.item(), bool(info.any()), bool(info == 0)] == [0, False, True]
    """)  # fmt: skip


def test_a_library_finds_its_own_handler_for_a_factory(dry):
    dry(UNKNOWN, """
        class Bundle:  # as a TensorDict does
            handlers = {torch.zeros_like: lambda **options: options}
            @classmethod
            def __torch_function__(cls, function, types, args, kwargs=None):
                return cls.handlers[function](**kwargs)
        class Marked(torch.Tensor): pass
        assert torch.zeros_like(Bundle(), device=0) == {"device": 0}
        with torch.device("cuda"):
            made = torch.ones_like(torch.ones(3, device="cpu").as_subclass(Marked), device=0)
        assert type(made) is Marked and made.is_cuda
    """)  # fmt: skip


@pytest.mark.parametrize(
    "expression",
    [
        "x[x > 9]",
        "x.nonzero()",
        "x.masked_select(x > 9)",
        "x.unique()",
        "torch.ones((x > 9).sum().item())",
        "x[0].repeat_interleave((x > 9).sum(1))",
    ],
)
def test_a_size_that_depends_on_values_is_the_worst_case(dry, expression):
    (guess,) = dry(UNKNOWN, f"assert len({expression}) == x.numel()").guesses
    assert guess.changes_size
    assert guess.line.endswith(".py:3")


@pytest.mark.parametrize(
    "function",
    [
        "torch.geqrf(a)",
        "torch.geqrf(a.mT[0])",
        "torch.linalg.lstsq(a, a[..., :2], driver='gels')",
        "torch.linalg.lstsq(a, a[..., 0], driver='gels')",
        "torch.linalg.lstsq(a[0].mT, a[0, 0], driver='gels')",
        "torch.linalg.lstsq(a.cpu(), a.cpu()[:1, :, :2])",
        "grad(F.multi_margin_loss(a[0], a[0, :, 0].long()), a)",
        "grad(F.multilabel_margin_loss(a[0], a[0].long()), a)",
        "grad(F.fractional_max_pool3d(a[None], 2, 1).sum(), a)",
    ],
)
def test_operators_without_a_meta_kernel_have_the_shapes_of_a_real_call(dry, function):
    dry(UNKNOWN, f"""
        from torch.autograd import grad
        from torch.utils._python_dispatch import _disable_current_modes
        def shapes(a):
            a = a.requires_grad_({function.startswith("grad")})
            return [(each.shape, each.dtype) for each in {function}]
        with _disable_current_modes():
            real = shapes(torch.rand(3, 7, 5))
        assert shapes(x.flatten()[:105].view(3, 7, 5)) == real
    """)  # fmt: skip


def test_forward_mode_differentiation_runs(dry):
    outcome = dry("""
        model, x = nn.Linear(512, 1).cuda(), torch.rand(512, device="cuda")
        assert torch.func.hessian(lambda x: model(x).tanh().sum())(x).shape == (512, 512)
    """)  # fmt: skip
    assert outcome.peak_bytes > 512 * 512 * 4


def test_non_maximum_suppression_keeps_every_box(dry):
    (guess,) = dry(UNKNOWN, """
        def keep_apart(boxes, scores):  # as in torchvision, which has no meta kernel either
            return (boxes[:, 0] > boxes[:, 2].roll(1)).index_fill(0, torch.tensor(0), 1).nonzero()
        library = torch.library.Library("vision", "DEF")
        library.define("nms(Tensor boxes, Tensor scores) -> Tensor")
        library.impl("nms", keep_apart, "CPU")
        kept = torch.ops.vision.nms(x[:, :4], x[:, 4])
        assert len(kept) == len(x) and kept.is_cuda
    """).guesses  # fmt: skip
    assert guess.changes_size


def test_every_expert_gets_a_token_and_one_gets_nearly_all(dry):
    (guess,) = dry(UNKNOWN, """
        class Router(nn.Linear):
            def forward(self, x):
                chosen = super().forward(x).topk(2).indices
                return [len(torch.where(chosen == expert)[0]) for expert in range(8)]
        loads = Router(1024, 8).cuda()(x)
        assert sum(loads) == 2048 and min(loads) > 0 and max(loads) > 1000, loads
    """).guesses  # fmt: skip
    assert guess.changes_size
    assert guess.line.endswith(".py:5")


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("x.repeat_interleave(x.long().flatten())", "aten::repeat_interleave"),
        ("torch.nested.nested_tensor([x, x[1:]])", "aten::_nested_tensor_from"),
        ("torch.ops.mine.twice(x)", "mine::twice"),
        ("torch.multiprocessing.SimpleQueue().put(x)", "sending a CUDA tensor"),
    ],
)
def test_what_cannot_be_modelled_is_named_even_if_the_script_catches_errors(dry, call, name):
    outcome = dry(UNKNOWN, f"""
        torch.library.custom_op("mine::twice", torch.clone, mutates_args=(), device_types="cpu", schema="(Tensor x) -> Tensor")
        try:
            {call}
        except BaseException:
            pass
    """, may_fail=True)  # fmt: skip  # noqa: E501
    assert outcome.error.startswith(name)
    assert ".py:5, cannot be modelled" in outcome.error


def test_a_mistake_in_the_script_is_its_own_error(dry):
    outcome = dry(UNKNOWN, "x @ x[:5]", may_fail=True)
    assert outcome.error.startswith("the script failed at")
    assert "x @ x[:5]" in outcome.traceback
    assert "guess" not in outcome.error


def test_a_failure_after_a_guess_names_that_guess(dry):
    outcome = dry(UNKNOWN, "assert x.sum().item() > 100", may_fail=True)
    assert "a guess may be the cause" in outcome.error
    assert outcome.error.endswith("a value read from a tensor: 0.5")


def test_a_loop_that_waits_for_a_value_is_cut_short(dry):
    outcome = dry(UNKNOWN, "done = x.sum() > 5", "while not done: pass")
    assert outcome.cut_short
    assert ".py:4" in outcome.notes[0]


def test_a_solver_that_waits_for_convergence_is_ended_and_the_rest_runs(dry):
    outcome = dry(UNKNOWN, """
        model = nn.Linear(1024, 1024).cuda()
        while x.abs().max() > 1e-3:
            x = model(x)
        torch.empty(2**28, device="cuda")
    """)  # fmt: skip
    assert outcome.cut_short
    assert ".py:4 waits for a value" in outcome.notes[0]
    assert outcome.peak_bytes > 1024 * MIB


def test_a_loop_that_trains_until_convergence_is_not_cut_short(dry):
    outcome = dry(UNKNOWN, """
        model = nn.Linear(1024, 1024).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        while (loss := model(x).mean()) > 1e-3:
            loss.backward()
            optimizer.step()
    """)  # fmt: skip
    assert not outcome.cut_short


def test_a_tensor_may_be_larger_than_this_machine(dry):
    outcome = dry("""
        import resource, subprocess
        weights = nn.init.trunc_normal_(torch.empty(2**19, 2**19)).cuda()
        assert (weights + 1).sum().item()
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2**20 * (2 if sys.platform == "linux" else 2048)
        if not os.fork():
            os._exit(0)
    """)  # noqa: E501
    assert outcome.peak_bytes // MIB == 2 * 2**20


def test_the_most_that_a_count_can_be_follows_it_through_arithmetic(dry):
    dry("""
        count = (torch.randn(2**20, device="cuda") > 0).sum()
        assert (7 + 2 * count - 1).item() == 2**21 + 6
    """)


def test_a_distribution_takes_a_guessed_sample_back_from_a_buffer(dry):
    dry(UNKNOWN, """
        import numpy
        policy, buffer = torch.distributions.Bernoulli(logits=x), numpy.zeros(x.shape, "f")
        buffer[:] = policy.sample().cpu().numpy()
        policy.log_prob(torch.tensor(buffer).cuda())
        assert torch.distributions.Beta(x, x).rsample().shape == x.shape
    """)  # fmt: skip
