import pytest
import torch

import nbtensor as nt
from nbtensor.recording.index import index_of, starting_state


@pytest.fixture
def tape():
    """The steps are mul, exp and sum, then a pass back through sum and mul, and one back through exp."""
    x, seed = torch.tensor([1.0, 2.0], requires_grad=True), torch.ones(2)
    with nt.GradientTape() as tape:
        square = x * x
        grown = x.exp()
        loss = square.sum()
        loss.backward()
        grown.backward(seed)
    return tape


def test_an_op_is_listed_once_among_the_users_of_a_value(tape):
    users = index_of(tape._read()).users
    assert (users[tape["x"]], users[tape["loss"]]) == (tape.ops[:2], [])


def test_each_pass_has_its_own_values_and_contributions(tape):
    index, (mul, exp, _) = index_of(tape._read()), tape.ops
    assert [value.name for value in index.reached(0)] == ["x", "square", "loss"]
    assert [value.name for value in index.reached(1)] == ["x", "grown"]
    assert [(value.name, part.grad.tolist()) for value, part in index.sent(mul, 0)] == [("x", [1, 2])] * 2
    assert index.sent(exp, 0) == index.reached(2) == []


def test_a_position_counts_the_steps_done(tape):
    index, (mul, exp, total) = index_of(tape._read()), tape.ops
    assert list(index.steps("backward", 0).items()) == [(total, 4), (mul, 5)]
    for done, step in enumerate(tape.steps, 1):
        assert index.position(step.op, step.phase, step.pass_index) == done
    assert index.position(exp, "backward", 0) == index.position(None, "backward", 0) == 4
    assert index.position(mul, "tangent") == len(tape.steps)


def test_an_index_is_kept_until_the_recording_changes():
    x = torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        loss = x.sum()
    before = index_of(tape._read())
    assert index_of(tape._read()) is before and before.reached(0) == []
    loss.backward()
    assert index_of(tape._read()).reached(0) == [tape[x], tape[loss]]


def test_every_state_of_a_tensor_has_the_same_first_state():
    x = torch.ones(2)
    with nt.GradientTape() as tape:
        y = x.add_(1).mul_(2) + 1
    first, *later, result = tape.values
    assert index_of(tape._read()).first_states == {**dict.fromkeys([first, *later], first), result: result}
    assert (starting_state(tape[x]), starting_state(tape[y])) == (first, result)


def test_a_parameter_made_in_the_block_starts_after_its_initialisation():
    with nt.GradientTape() as tape:
        layer = torch.nn.Linear(2, 1)
        layer(torch.ones(2)).backward()
        torch.optim.SGD(layer.parameters(), lr=0.1).step()
    used = next(op for op in tape.ops if op.name == "linear").inputs[1]
    assert used.previous is not None
    assert starting_state(used.next) is used
