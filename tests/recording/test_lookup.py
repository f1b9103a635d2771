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


@pytest.mark.parametrize("key", [0, None, slice(1), nn.Identity()])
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
