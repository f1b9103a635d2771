"""`tape[...]` finds the value that a tensor or a name stands for."""

import pytest
import torch
from torch import nn

import nbtensor as nt


def test_a_tensor_and_its_name_find_one_value():
    x = torch.ones(2)
    with nt.GradientTape() as tape:
        y = x * 2
    assert tape.values == [tape[x], tape[y]] == [tape["x"], tape["y"]]


def test_an_unnamed_result_answers_to_its_expression():
    x = torch.ones(2)
    with nt.GradientTape() as tape:
        (x * 2).sum()
    assert tape["x * 2"] is tape.ops[0].outputs[0]


def test_a_name_finds_its_newest_value_and_a_tensor_its_own():
    with nt.GradientTape() as tape:
        h = first = torch.ones(1)
        for _ in range(3):
            h = h * 2
        h += 1
    assert (tape["h"].data, tape[first].data, tape["first"].data) == (9, 1, 1)


def test_a_second_name_finds_the_same_value():
    with nt.GradientTape() as tape:
        y = torch.ones(1)
        alias = y
    assert tape["alias"] is tape["y"] is tape[alias]


def test_a_name_that_was_pointed_back_at_an_older_tensor_finds_that_tensor():
    with nt.GradientTape() as tape:
        best = first = torch.ones(1)
        best = first * 2
        best = first
    assert tape["best"] is tape[best]


def test_a_variable_that_a_function_has_dropped_can_be_found():
    def helper(v):
        hidden = v * 10
        return hidden + 1

    with nt.GradientTape() as tape:
        helper(torch.ones(1))
    assert tape["hidden"].data == 10


def test_a_parameter_is_found_in_the_state_that_the_forward_pass_used(same):
    model, x = nn.Linear(1, 1), torch.ones(1)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), model.weight.detach().clone()
    with nt.GradientTape() as tape:
        model(x).sum().backward()
        optimizer.step()
    assert tape[model.weight] is tape["model.weight"] is tape["weight"]
    same(tape[model.weight].data, before)
    same(tape[model.weight].grad, [[1.0]])


def test_an_evaluation_after_a_step_counts_as_a_forward_pass(same):
    model, x = nn.Linear(1, 1), torch.ones(1)
    with nt.GradientTape() as tape:
        model(x).sum().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        with torch.no_grad():
            model(x)
    same(tape[model.weight].data, model.weight)


def test_a_missing_name_is_answered_with_the_nearest_names():
    with nt.GradientTape() as tape:
        hidden = torch.ones(1)
        loss = hidden * 2
    with pytest.raises(KeyError, match=r"'hiden'.*'hidden'"):
        tape["hiden"]
    with pytest.raises(KeyError, match=r"'zzz'.*'loss'"):
        tape["zzz"]
    assert ("loss" in tape, loss in tape, "hiden" in tape) == (True, True, False)


def test_an_empty_tape_says_that_it_is_empty():
    with pytest.raises(KeyError, match="empty"):
        nt.GradientTape()["x"]


def test_a_tensor_that_only_equals_a_recorded_one_is_not_found():
    with nt.GradientTape() as tape:
        y = torch.ones(1)
    for stranger in y.clone(), y.detach():
        with pytest.raises(KeyError, match="not on the tape"):
            tape[stranger]


@pytest.mark.parametrize("key", [0, None, slice(1), [nn.Identity()]])
def test_any_other_key_is_refused_by_its_type(key):
    with pytest.raises(TypeError, match=type(key).__name__):
        nt.GradientTape()[key]


def test_a_leaf_that_is_a_view_is_found_in_the_state_that_has_its_gradient(same):
    w = torch.ones(4).view(2, 2).requires_grad_()
    with nt.GradientTape() as tape:
        w.sum().backward()
        with torch.no_grad():
            w -= w.grad
    assert tape[w].kind == "leaf"
    same(tape[w].grad, w.grad)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.spare = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        out = self.attn(x).tanh()
        return out.sum(), x, out, out * 2


@pytest.fixture
def blocks():
    model, x = nn.ModuleList([Block(), Block()]), torch.ones(2)
    with nt.GradientTape() as tape:
        outputs = model[0](x), model[1](x), model[0](x)
    return tape, model, outputs


def test_a_module_or_its_path_finds_the_main_output_of_its_newest_call(blocks):
    tape, model, outputs = blocks
    assert tape[model[1]] is tape["model.1"] is tape["1"] is tape[outputs[1][2]]
    assert tape.all(model[0]) == tape.all("0") == [tape[outputs[0][2]], tape[outputs[2][2]]]
    assert tape[model[0]] is tape[outputs[2][2]]
    assert tape["1.attn"].op.name == "linear"
    assert tape.what_if({"x": 2.0})[model[1]].index == tape[model[1]].index


def test_a_path_that_stands_for_no_one_output_says_why(blocks):
    tape, *_ = blocks
    for key, cause in [
        ("attn", "2 paths end in 'attn': 'model.0.attn', 'model.1.attn'"),
        ("1.spare", "ran no op"),
        ("ttn", "No value named"),
        (nn.ReLU(), "never ran it"),
    ]:
        with pytest.raises(KeyError, match=cause):
            tape[key]
        assert key not in tape


def test_all_gives_each_value_of_a_name_and_each_state_of_a_tensor():
    h, total = torch.ones(1), torch.zeros(1)
    with nt.GradientTape() as tape:
        for _ in range(3):
            h = h * 2
            total += h
    assert [value.data.item() for value in tape.all("h")] == [1, 2, 4, 8]
    assert [value.data.item() for value in tape.all(total)] == [0, 2, 6, 14]
    first = tape.all(total)[0]
    assert tape[first] is first and first in tape and first not in nt.GradientTape()
