import random

import pytest

from streamprof.snapshot.scope_tree import scope_rows


def test_repeated_layers_fold_and_outrank_a_larger_single_scope():
    by_scope = {f"model/layers.{n}/{part}": 8 for n in range(30) for part in ("mlp", "attention")}
    by_scope |= {"lm_head": 300, "": 215, "loss": 5}
    assert scope_rows(by_scope, 10) == [
        (0, "model/layers.* x 30", 480),
        (1, "mlp", 240),
        (1, "attention", 240),
        (0, "lm_head", 300),
        (0, "(no scope)", 215),
        (0, "(the rest)", 5),
    ]


def test_what_an_operator_calls_is_left_out():
    by_scope = {
        "forward/aten::dropout/aten::empty_like/aten::empty_strided": 3,
        "forward/aten::dropout/aten::mul": 2,
        "load/aten::empty_like/aten::empty_strided": 4,
    }
    assert scope_rows(by_scope, 10) == [(0, "forward/aten::dropout", 5), (0, "load", 4)]


def test_numbered_parts_of_one_layer_stay_apart():
    assert scope_rows({"fc1": 2, "fc2": 1}, 10) == [(0, "fc1", 2), (0, "fc2", 1)]


@pytest.mark.parametrize("seed", range(20))
def test_every_level_adds_up_to_the_row_above_it(seed):
    chance = random.Random(seed)
    names = ("a", "b", "h.0", "h.1", "3", "aten::mm")
    by_scope = {
        "/".join(chance.choices(names, k=chance.randrange(5))): chance.randrange(1, 1000)
        for _ in range(60)
    }
    rows = [(-1, "", sum(by_scope.values())), *scope_rows(by_scope, chance.randrange(1, 15))]
    for position, (depth, _, size) in enumerate(rows):
        below = []
        for row in rows[position + 1 :]:
            if row[0] <= depth:
                break
            below += [row[2]] * (row[0] == depth + 1)
        assert sum(below) == size or (depth >= 0 and not below)
