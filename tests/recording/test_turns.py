"""Values with one name are told apart by their turn."""

import pytest
import torch
from torch import nn

import nbtensor as nt
from nbtensor.recording.turns import turn_name


def turns(tape, name):
    return [turn_name(value) for value in tape.all(name)]


@pytest.fixture
def rnn():
    w, xs, h = torch.tensor(0.5, requires_grad=True), torch.randn(3), torch.tensor(1.0)
    with nt.GradientTape() as tape:
        for x in xs:
            z = w * h + x
            h = z.tanh()
        h.backward()
    return tape


def test_a_loops_turns_count_from_one_and_its_start_is_zero(rnn):
    assert turns(rnn, "h") == ["h₀", "h₁", "h₂", "h₃"]
    assert turns(rnn, "x") + turns(rnn, "z") == ["x₁", "x₂", "x₃", "z₁", "z₂", "z₃"]
    assert turns(rnn, "w * h") == ["(w * h)₁", "(w * h)₂", "(w * h)₃"]
    assert turns(rnn, "w") == ["w"]


def test_a_turn_is_a_key_and_is_in_the_rules(rnn):
    assert [rnn["h₂"]] == rnn.all("h₂") == rnn.all("h")[2:3] and rnn["h₂"].name == "h"
    with pytest.raises(KeyError, match="h₄"):
        rnn["h₄"]
    assert rnn.explain(rnn["h₂"].op).terms[0].latex.startswith(r"\frac{\partial h_{3}}{\partial z_{2}} =")


def test_a_loop_that_was_written_out_is_numbered_and_a_write_in_place_is_no_new_turn():
    h = torch.ones(2)
    with nt.GradientTape() as tape:
        h = h.sin()
        h += 1
        h = h.cos()
    assert turns(tape, "h") == ["h₀", "h₁", "h₁", "h₂"]


class Block(nn.Module):
    def forward(self, x):
        inner = x.sin()
        inner = inner.cos()
        return inner + x


class Recurrent(nn.Module):
    def forward(self, h):
        for _ in range(11):
            h = h.tanh()
        return h


def test_inside_a_model_only_a_loop_is_numbered():
    model, recurrent, h = nn.Sequential(Block(), Block()), Recurrent(), torch.ones(2)
    with nt.GradientTape() as tape:
        for _ in range(2):
            out = model(h)
        h = recurrent(h)
    assert set(turns(tape, "inner")) == {"inner"}
    assert turns(tape, "out") == ["out₁", "out₂"] and tape["out₂"] is tape[out]
    assert turns(tape, "h")[::5] == ["h₀", "h₅", "h₁₀"]


def test_a_parameter_keeps_its_name_through_updates():
    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    with nt.GradientTape() as tape:
        for _ in range(2):
            layer(torch.ones(2)).backward()
            optimizer.step()
    assert set(turns(tape, layer.weight)) == {"layer.weight"}
