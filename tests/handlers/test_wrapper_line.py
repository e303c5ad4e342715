from streamprof.events import Frame, Stack
from tests.findings.story import Story

PACKAGES = "/env/lib/python3.12/site-packages"
USER = Frame("main", "train.py", 41)
TORCH = Frame("forward", f"{PACKAGES}/torch/nn/modules/linear.py", 134)
TRAINER = Frame("train", f"{PACKAGES}/transformers/trainer.py", 2000)


def in_model(line):
    return Frame("forward", f"{PACKAGES}/transformers/modeling_x.py", line)


def peak_of(*sized_stacks):
    story = Story()
    for number, (size, *frames) in enumerate(sized_stacks):
        story.events.append(Stack(number, tuple(frames)))
        story.new(size, stack=number)
    return story.snapshot().devices["cuda:0"].peak


def test_under_a_trainer_the_innermost_library_line_is_blamed_beside_the_users():
    peak = peak_of((5, TORCH, in_model(7), TRAINER, USER), (4, in_model(9), TRAINER, USER))
    assert peak.by_line == {
        "transformers/modeling_x.py:7 (forward) via train.py:41 (main)": 5,
        "transformers/modeling_x.py:9 (forward) via train.py:41 (main)": 4,
    }


def test_a_line_that_calls_a_whole_model_is_split_by_the_models_lines():
    peak = peak_of((5, TORCH, in_model(7), USER), (4, in_model(9), USER), (1, TORCH, USER))
    assert peak.by_line == {"train.py:41 (main)": 10}
    assert peak.within_line == {
        "in transformers/modeling_x.py:7 (forward)": 5,
        "in transformers/modeling_x.py:9 (forward)": 4,
        "(the line itself)": 1,
    }


def test_a_helper_that_allocates_for_everyone_is_split_by_its_first_callers_that_differ():
    helper = Frame("allocate", "pool.py", 3), Frame("new", "pool.py", 20)
    peak = peak_of((5, *helper, Frame("weights", "a.py", 1), USER), (4, *helper, USER))
    assert peak.within_line == {"from a.py:1 (weights)": 5, "from train.py:41 (main)": 4}


def test_a_line_that_holds_half_or_less_is_not_split():
    other = Frame("load", "data.py", 2)
    peak = peak_of((3, in_model(7), USER), (2, in_model(9), USER), (5, other))
    assert peak.within_line == {}
