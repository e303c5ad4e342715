import pytest

from streamprof.events import Note, Operator, Scope
from tests.readers.torch_trace.traces import annotation, memory, only, read, span, sums_by_name


def calls(trace):
    return read(trace, detail=True, needs_memory=False)


def device_times(events):
    return {e.name: (e.device_ns, e.self_device_ns) for e in only(Operator, events)}


def launch(ts, correlation, **args):
    return span("cudaLaunchKernel", ts, 2, cat="cuda_runtime", correlation=correlation, **args)


def kernel(dur, correlation, **args):
    return span("gemm", 500, dur, 7, "kernel", correlation=correlation, **args)


def test_self_figures_leave_out_callees_and_other_threads():
    trace = [annotation("ProfilerStep#3", 0, 100), span("outer", 10, 50), span("inner", 20, 5)]
    trace += [memory(15, 8, 1), memory(22, 32, 2), memory(70, -8, 1), memory(23, 999, 3, tid=2)]
    assert sums_by_name(calls(trace)) == {
        "inner": (1, 5000, 5000, 32, 32),
        "outer": (1, 50_000, 45_000, 40, 8),
        "ProfilerStep*": (1, 100_000, 50_000, 32, -8),
    }


def test_an_only_callee_of_the_same_name_is_one_call_with_its_caller():
    trace = [span("mul", 0, 30), span("mul", 2, 20), span("mul", 3, 10), span("to", 4, 1)]
    events = calls([*trace, memory(1, 1), memory(10, 2), memory(4.5, 4)])
    assert sums_by_name(events)["mul"] == (1, 30_000, 29_000, 7, 3)
    assert [scope.name for scope in only(Scope, events)][1:] == ["mul", "mul", "mul", "to"]


def test_a_callee_of_the_same_name_with_a_sibling_is_a_call_of_its_own():
    trace = [span("sum", 0, 30), span("sum", 2, 10), span("to", 20, 1)]
    assert sums_by_name(calls(trace))["sum"] == (2, 40_000, 29_000, 0, 0)


def test_device_time_goes_to_the_operator_that_a_kernel_names_and_to_its_callers():
    trace = [span("linear", 0, 50, External_id=1), span("mm", 0, 20, External_id=2)]
    trace += [span("view", 30, 1, External_id=3), launch(5, 70, External_id=2)]
    trace += [kernel(7, 70, External_id=2), kernel(0.5, 71, External_id=2)]
    events = calls([*trace, kernel(3, 72, External_id=1)])
    assert device_times(events) == {
        "linear": (10_500, 3000),
        "mm": (7500, 7500),
        "view": (None, None),
        "cudaLaunchKernel": (None, None),
    }
    assert sums_by_name(events)["mm"][2] == 18_000


def test_a_kernel_that_names_no_operator_is_found_through_its_launch():
    trace = [span("mm", 0, 20, External_id=1), span("other", 30, 5, External_id=70), launch(5, 70)]
    events = calls([*trace, kernel(7, 70, External_id=70), kernel(9, 71)])
    assert (device_times(events)["mm"], device_times(events)["other"]) == (
        (7000, 7000),
        (None, None),
    )
    assert any(note.text.startswith("1 kernels have no launch") for note in only(Note, events))


@pytest.mark.parametrize(
    ("args", "inputs"),
    [
        (
            {
                "Input_Dims": [[2, 3], [], [4]],
                "Input_type": ["c10::BFloat16", "Scalar", "long int"],
                "Input_Strides": [[1, 2], [], [1]],
            },
            (((2, 3), (), (4,)), ("bfloat16", None, "int64"), ((1, 2), (), (1,))),
        ),
        (
            {"Input_Dims": [[[2], [3, 1]], []], "Input_type": ["TensorList", "Scalar"]},
            (((2,), (3, 1), ()), (None, None, None), None),
        ),
        ({"Input_Dims": "many"}, (None, None, None)),
        ({}, (None, None, None)),
    ],
)
def test_inputs_have_shapes_dtypes_and_strides(args, inputs):
    (call,) = only(Operator, calls([span("aten::cat", 0, 1, **args)]))
    assert (call.input_shapes, call.input_dtypes, call.input_strides) == inputs
