"""A what-if gives what running the program again gives, or refuses. It never reuses an outdated number."""

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell

import nbtensor as nt
from nbtensor.api.tape import scenario_of

from .gap_programs import HARMLESS, REFUSED
from .test_what_if import leaf

OLD, NEW = [1.0, 2.0, 3.0], [5.0, 4.0, 2.0]


def plain(program, numbers):
    torch.manual_seed(0)
    return program(leaf(numbers), torch.no_grad).detach()


def recorded(program):
    torch.manual_seed(0)
    x = leaf(OLD)
    with nt.GradientTape() as tape:
        result = program(x, tape.stop_recording)
    return tape, x, result


@pytest.mark.parametrize("name", REFUSED)
def test_an_outcome_that_the_tape_cannot_redo_is_refused_with_its_cause(name):
    program, words = REFUSED[name]
    assert not torch.equal(plain(program, OLD), plain(program, NEW))
    tape, x, _ = recorded(program)
    with pytest.raises(nt.ReplayError, match=words):
        tape.what_if({x: NEW})


@pytest.mark.parametrize("name", [name for name in REFUSED if "hook" not in name])
def test_the_same_numbers_are_no_reason_to_refuse(name, same):
    tape, x, result = recorded(REFUSED[name][0])
    same(tape.what_if({x: OLD})[result].data, result.detach())


@pytest.mark.parametrize("name", HARMLESS)
def test_what_never_comes_back_is_no_reason_to_refuse(name, same):
    tape, x, result = recorded(HARMLESS[name])
    same(tape.what_if({x: NEW})[result].data, plain(HARMLESS[name], NEW))


def test_a_tensor_that_a_pause_read_before_any_op_did_is_told_from_another(same):
    x, k = leaf(2.0), leaf(3.0)
    with nt.GradientTape() as tape:
        with tape.stop_recording():
            scale = k * 2
        y = x * scale + k
    same(tape.what_if({x: 5.0})[y].data, 33.0)
    with pytest.raises(nt.ReplayError, match="k was read under stop_recording"):
        tape.what_if({k: 5.0})


def test_a_sweep_has_gaps_where_a_number_would_be_outdated():
    w = leaf(2.0)
    with nt.GradientTape() as tape:
        (w * w / w.abs().item()).backward()
    assert scenario_of(tape).sweep(tape[w], [-2, 1, 2]) == [2, None, 2]


def test_with_no_source_only_a_number_that_no_later_op_can_have_taken_is_accepted(same):
    def run(last_line):
        names = {"nt": nt, "x": leaf(2.0)}
        exec(f"with nt.GradientTape() as tape:\n y = x * x\n n = y.item()\n {last_line}", names)
        return names["tape"].what_if({names["x"]: 3.0})[names["x"]]

    same(run("y.backward()").grad, 6.0)
    with pytest.raises(nt.ReplayError, match="no source"):
        run("(y * (n + 1)).backward()")


def test_a_number_is_followed_from_one_cell_to_another(same):
    shell = InteractiveShell(user_ns={"x": leaf(2.0), "nt": nt})
    try:
        for cell in [
            "seen = []\ndef log(t):\n    seen.append(t.sin().item())",
            "with nt.GradientTape() as logs:\n    y = x * x\n    log(y)\n    y = y * 2",
            "with nt.GradientTape() as uses:\n    log(x)\n    z = x * (seen[-1] + 1)",
        ]:
            shell.run_cell(cell, store_history=False).raise_error()
        same(shell.user_ns["logs"].what_if({"x": 3.0})["y"].data, 18.0)
        with pytest.raises(nt.ReplayError, match=r"seen\[-1\]"):
            shell.user_ns["uses"].what_if({"x": 3.0})
    finally:
        InteractiveShell.clear_instance()


def test_a_pass_from_outside_the_block_replays_only_if_its_seed_is_constant(same):
    x = leaf([1.0, 1.0])
    with nt.GradientTape() as tape:
        y = x * x
    weights = torch.tensor([1.0, 2.0])
    loss = (y * weights).mean() * 4
    loss.backward(retain_graph=True)
    y.backward(torch.tensor([3.0, 5.0]), retain_graph=True)
    totals = [gradient.total.tolist() for gradient in tape.what_if({x: 3.0})[x].gradients.values()]
    assert totals == [[12, 24], [18, 30]]
    y.abs().sum().backward()  # its seed is all ones, but only for these numbers
    with pytest.raises(nt.ReplayError, match="began outside the block"):
        tape.what_if({x: 3.0})
