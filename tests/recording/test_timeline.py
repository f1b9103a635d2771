"""Steps, passes and events come in the order that things happened."""

import torch
from torch import nn

import nbtensor as nt


def events(tape, kind):
    assert tape.steps
    return [event for event in tape._recording.events if event.kind == kind]


def test_steps_go_forward_and_then_back_through_the_ops_that_the_pass_reached():
    x = torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x.sin()
        y.detach()
        y.sum().backward()
        x.cos()
    assert [(step.phase, step.op.name, step.pass_index) for step in tape.steps] == [
        ("forward", "sin", None),
        ("forward", "detach", None),
        ("forward", "sum", None),
        ("backward", "sum", 0),
        ("backward", "sin", 0),
        ("forward", "cos", None),
    ]


def test_backward_steps_come_in_the_engines_order():
    x, order = torch.ones(2, requires_grad=True), []
    with nt.GradientTape() as tape:
        a, b = x.sin(), x.cos()
        c, d = b.exp(), a.tanh()
        e = c @ d
    for tensor in a, b, c, d, e:
        tensor.grad_fn.register_prehook(lambda grads, op=tape[tensor].op: order.append(op))
    e.backward()
    assert [step.op for step in tape.steps[5:]] == order


def test_values_and_ops_keep_their_identity_and_gain_gradients_later(same):
    x = torch.tensor(3.0, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x * x
        value, op = tape[x], tape.ops[0]
        assert (value.grad, value.contributions, tape["y"].data.item()) == (None, [], 9)
    y.backward()
    same(value.grad, 6.0)
    assert tape[x] is value
    assert tape.ops[0] is op is value.contributions[0].op


def test_reading_records_nothing():
    x = torch.ones(9, requires_grad=True)
    with nt.GradientTape() as tape:
        (x * x).sum().backward()
        before = tape.ops, tape.values, tape.steps
        shown = str(tape), repr(tape), repr(tape.ops), repr(tape[x].contributions), tape[x].grad
    assert all(item is not None for item in shown)
    assert (tape.ops, tape.values, tape.steps) == before


def test_changing_a_list_that_the_tape_gave_leaves_the_tape_as_it_was():
    with nt.GradientTape() as tape:
        torch.ones(1)
    tape.ops.clear(), tape.values.clear(), tape.steps.clear()
    assert (len(tape.ops), len(tape.values), len(tape.steps)) == (1, 1, 1)


def test_each_value_says_what_kind_it_is():
    norm, x, w = nn.BatchNorm1d(2), torch.randn(3, 2), torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        y = norm(x) * w
        inside = torch.ones(1, requires_grad=True)
    tensors = x, w, norm.weight, norm.running_mean, y, inside
    assert [tape[t].kind for t in tensors] == ["input", "leaf", "parameter", "buffer", "result", "leaf"]
    assert [tape[t].requires_grad for t in tensors] == [t.requires_grad for t in tensors]


def test_an_event_notes_where_a_tensor_left_torch():
    with nt.GradientTape() as tape:
        x = torch.ones(1)
        x.item(), float(x), bool(x), x.tolist()
        y = x * 2
        y.numpy()
    assert [(e.detail, e.position, e.value.name, e.source.expression) for e in events(tape, "escape")] == [
        ("item", 1, "x", "x.item()"),
        ("item", 1, "x", "float(x)"),
        ("bool", 1, "x", "bool(x)"),
        ("tolist", 1, "x", "x.tolist()"),
        ("numpy", 2, "y", "y.numpy()"),
    ]


def test_a_branch_on_a_tensor_is_an_event_at_its_line():
    with nt.GradientTape() as tape:
        x = torch.ones(1)
        if x > 0:
            x.sin()
    (event,) = events(tape, "escape")
    assert (event.value.name, event.source.text) == ("x > 0", "if x > 0:")


def test_events_note_reads_and_clears_of_grad():
    x = torch.ones(1, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x * 2
        assert x.grad is None
        y.backward()
        assert x.grad is not None
        x.grad = None
    assert [(event.detail, event.position) for event in events(tape, "grad-read")] == [("none", 1), ("", 2)]
    assert [(event.detail, event.value) for event in events(tape, "grad-set")] == [("none", tape[x])]


def test_events_note_calls_of_modules_backward_and_optimisers():
    model, x = nn.Sequential(nn.Linear(1, 1), nn.Identity()), torch.ones(1)
    optimizer = torch.optim.SGD(model.parameters())
    with nt.GradientTape() as tape:
        model(x).backward()
        optimizer.step()
    assert [event.detail for event in events(tape, "module")] == ["model", "model.0", "model.1"]
    assert [(event.position, event.source.text) for event in events(tape, "backward")] == [
        (1, "model(x).backward()")
    ]
    assert [(event.position, event.detail) for event in events(tape, "optimizer")] == [(2, "SGD")]


def test_a_pass_knows_its_line_inside_the_block_or_after_it():
    x = torch.ones(1, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x + 1
        y.backward()
    torch.autograd.grad(y, x)
    assert len(tape.steps) == 3
    assert [run.source.text for run in tape._recording.passes] == [
        "y.backward()",
        "torch.autograd.grad(y, x)",
    ]
