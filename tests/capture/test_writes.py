"""Views, and writes in place: each write makes a new value and leaves the old one as it was."""

import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbtensor as nt


def history(value):
    return [*(history(value.previous) if value.previous else []), value.data.tolist()]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.view(-1),
        lambda x: x.T,
        lambda x: x[1:, ::2],
        lambda x: x.expand(2, 3, 3),
        lambda x: x.diagonal(),
        lambda x: x.unfold(0, 2, 1),
        lambda x: x.as_strided((2, 2), (1, 1), 1),
        lambda x: x.view_as(x),
        lambda x: x[:0],
    ],
)
def test_a_view_has_a_value_and_a_gradient_of_its_own(view, agrees, device):
    def program():
        x = torch.randn(3, 3, requires_grad=True)
        seen = view(x)
        loss = (seen**2).sum() + x.sum()
        return locals()

    agrees(program)


def test_each_write_makes_a_value_with_its_own_gradient(device, same):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    with nt.GradientTape() as tape:
        y = x + 0
        y *= 3
        y += x
        y.sum().backward()
    assert history(tape[y]) == [[1, 2], [3, 6], [4, 8]]
    for op, slope in zip(tape.ops, (3.0, 1.0, 1.0), strict=False):
        same(op.outputs[0].grad, [slope, slope])
    same(tape[x].grad, [4.0, 4.0])


@pytest.mark.parametrize(
    "write",
    [
        "y[0] = w[1]",
        "y[:, 1:] = w[:, :2]",
        "y[y > 0] = 0",
        "y[[0, 2]] = w[0]",
        "y[0] += w[0]",
        "y[0][1] *= 2",
        "y[0, 0] = y[1, 1]",
        "y[...] = w",
        "y.T[0].mul_(w[0].detach())",
        "y.diagonal().zero_()",
        "y.view(-1)[::2].copy_(w[0, 0])",
        "y.masked_fill_(w > 0, 1)",
        "y.index_add_(0, torch.tensor([0, 0, 1]), w)",
        "y.add_(y)",
        "y.t_()",
        "y.unsqueeze_(0)",
        "F.relu(y, inplace=True)",
        "F.leaky_relu(y, 0.1, True)",
        "F.dropout(y, 0.5, True, True)",
        "nn.SiLU(inplace=True)(y[0])",
        "torch.relu_(input=y)",
        "torch._foreach_add_([y], [w])",
        "torch.ops.aten.add_.Tensor(y, w)",
    ],
)
def test_a_write_gives_the_numbers_and_gradients_of_plain_torch(write, agrees, device):
    def program():
        x, w = torch.randn(3, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
        y, other = x * 2, w.sum()
        exec(write, {"torch": torch, "F": F, "nn": nn, "y": y, "w": w})
        loss = (y**2).sum() + other
        return locals()

    tape = agrees(program)
    first = tape.ops[2].outputs[0]
    assert torch.equal(first.data, tape["x"].data * 2)
    assert first.next is not None
    assert first.next.op is not None


def test_filling_an_empty_tensor_connects_it_to_the_graph(agrees, device):
    def program():
        x = torch.randn(3, requires_grad=True)
        table = torch.zeros(3, 3)
        for row in range(3):
            table[row] = x**row
        loss = (table**2).sum()
        return locals()

    assert len(history(agrees(program)["table"])) == 4


def test_a_write_through_a_view_makes_a_new_value_of_its_base(device, same):
    x = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    with nt.GradientTape() as tape:
        base = x * 1
        view = base[:2]
        view.mul_(10)
        (base * torch.tensor([1.0, 2.0, 3.0])).sum().backward()
    assert tape.ops[2].outputs == [tape[view], tape[base]]
    assert history(tape[base]) == [[1, 2, 3], [10, 20, 3]]
    same(tape[base].grad, [1.0, 2.0, 3.0])
    same(tape[base].previous.grad, [10.0, 20.0, 3.0])


def test_a_write_reaches_a_sibling_view(agrees, device):
    def program():
        x = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
        base = x * 1
        left, right = base[:2], base[1:]
        left.mul_(10)
        loss = (right**2).sum()
        return locals()

    tape = agrees(program)
    assert history(tape["right"]) == [[2, 3], [20, 3]]
    assert tape["right"].op.name == "mul_"


def test_a_write_to_a_base_reaches_a_view_that_is_never_used_again(device):
    with nt.GradientTape() as tape:
        base = torch.zeros(2)
        view = base[:1]
        base += 1
    assert history(tape[view]) == [[0], [1]]


def test_a_write_to_a_view_from_outside_reaches_its_base(device):
    base = torch.zeros(3)
    view = base[:1]
    with nt.GradientTape() as tape:
        view += 1
    assert history(tape[base]) == [[0, 0, 0], [1, 0, 0]]


def test_a_write_through_a_detached_alias_reaches_the_original(device):
    x = torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x * 2
        y.detach().add_(1)
        z = y + 0
    assert history(tape[z].op.inputs[0]) == [[2, 2], [3, 3]]
    assert tape[y].op.name == "add_"


@pytest.mark.parametrize(
    "write", [lambda y: y.data.clamp_(max=3), torch.no_grad()(lambda y: y.clamp_(max=3))]
)
def test_a_result_that_is_written_out_of_autograds_sight_still_gets_its_gradient(write, agrees, device):
    def program():
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        y = x * 2
        write(y)
        loss = (y**2).sum()
        return locals()

    agrees(program)


def test_an_out_argument_gets_a_new_value(device):
    x, out = torch.tensor([2.0, 1.0]), torch.zeros(2)
    values, indices = torch.empty(0), torch.empty(0, dtype=torch.long)
    with nt.GradientTape() as tape:
        torch.add(x, 1, out=out)
        torch.sort(x, out=(values, indices))
    assert history(tape[out]) == [[0, 0], [3, 2]]
    assert history(tape[indices]) == [[], [1, 0]]


@pytest.mark.parametrize(
    "update",
    [
        "w.data -= 1",
        "w.data.sub_(1)",
        "w.data = w.data - 1",
        "w.data[:] = w.data - 1",
        "w.detach().sub_(1)",
        "with torch.no_grad(): w -= 1",
        "w.detach().numpy()[:] -= 1",
    ],
)
def test_a_leaf_that_is_updated_by_hand_has_a_gradient_for_each_state(update, same):
    w = torch.tensor([3.0], requires_grad=True)
    with nt.GradientTape() as tape:
        for _ in range(3):
            (w**2).sum().backward()
            exec(update, {"w": w, "torch": torch})
    used = [op.inputs[0] for op in tape.ops if op.name == "pow"]
    assert [(value.data.item(), value.grad.item()) for value in used] == [(3, 6), (2, 4), (1, 2)]
    assert tape[w] is used[-1]
    same(w.grad, [12.0])


@pytest.mark.parametrize("share", [torch.from_numpy, torch.as_tensor, torch.asarray, torch.from_dlpack])
@pytest.mark.parametrize("shared_before", [False, True])
def test_a_write_to_a_numpy_array_is_seen_by_the_next_op(share, shared_before):
    array = np.zeros(2)
    x = share(array) if shared_before else None
    with nt.GradientTape() as tape:
        x = x if shared_before else share(array)
        before = x + 0
        array[0] = 5
        after = x + 0
    assert tape[before].op.inputs[0].data.tolist() == [0, 0]
    assert tape[after].op.inputs[0].data.tolist() == [5, 0]


@pytest.mark.parametrize("export", [torch.Tensor.numpy, np.asarray, np.from_dlpack, lambda x: x[:1].numpy()])
def test_a_tensor_and_its_numpy_array_keep_sharing_memory(export):
    with nt.GradientTape() as tape:
        x = torch.zeros(2)
        array = export(x)
        x += 1
        array[0] += 5
        y = x + 0
    assert history(tape[y].op.inputs[0]) == [[0, 0], [1, 1], [6, 1]]


def test_a_write_after_the_block_leaves_the_tape_as_it_was(device):
    x = torch.ones(2)
    with nt.GradientTape() as tape:
        y = x * 2
    x.zero_(), y.zero_()
    assert (history(tape[x]), history(tape[y])) == ([[1, 1]], [[2, 2]])


def test_running_statistics_get_a_new_value_in_training_only(device, same):
    norm, x = nn.BatchNorm1d(2), torch.randn(4, 2)
    with nt.GradientTape() as tape:
        norm(x)
        norm.eval()(x)
    training, evaluation = (op for op in tape.ops if op.name == "batch_norm")
    same(tape[norm.running_mean].previous.data, [0.0, 0.0])
    same(tape[norm.running_mean].data, norm.running_mean)
    assert tape[norm.running_mean].op is training
    assert len(evaluation.outputs) == 1


def test_an_embedding_that_renormalises_its_weight_has_both_states(same):
    embedding = nn.Embedding(3, 4, max_norm=0.1)
    before = embedding.weight.detach().clone()
    with nt.GradientTape() as tape:
        embedding(torch.tensor([0, 1])).sum().backward()
    same(tape[embedding.weight].grad, embedding.weight.grad)
    states = [value.data for value in tape.values if value.name == "embedding.weight"]
    same(torch.stack(states), torch.stack([before, embedding.weight]))


@pytest.mark.needs("float64")
def test_converting_a_model_between_calls_gives_its_weights_new_values(device):
    layer, x = nn.Linear(2, 2), torch.ones(2)
    with nt.GradientTape() as tape:
        layer(x)
        layer.double()(x.double()).sum().backward()
    weights = [op.inputs[1] for op in tape.ops if op.name == "linear"]
    assert [value.data.dtype for value in weights] == [torch.float32, torch.float64]
    assert torch.equal(weights[1].grad, layer.weight.grad)


def test_resizing_and_set_make_new_values():
    with nt.GradientTape() as tape:
        x = torch.arange(4)
        x.resize_(2)
        x.set_(torch.tensor([7]))
    assert history(tape[x]) == [[0, 1, 2, 3], [0, 1], [7]]


def test_swapping_two_leaves_is_seen_by_the_next_op():
    a, b = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.ones(1))
    with nt.GradientTape() as tape, torch.no_grad():
        a + 0
        torch.utils.swap_tensors(a, b)
        y = a + 0
    assert tape[y].op.inputs[0].data.item() == 1


def test_a_write_through_numpy_is_seen_though_no_op_follows_it(same):
    with nt.GradientTape() as tape:
        a = torch.zeros(2)
        a.numpy()[0] = 1
    same(tape[a].data, [1.0, 0.0])
    same(tape.ops[0].outputs[0].data, [0.0, 0.0])


def through_dlpack(tensor):
    array = np.from_dlpack(tensor)
    return lambda: array.__setitem__(0, 7)


def from_another_thread(tensor):
    def write():
        thread = threading.Thread(target=lambda: tensor.data[:1].fill_(7))
        thread.start()
        thread.join()

    return write


@pytest.mark.parametrize("size", [3, 5000])
@pytest.mark.parametrize("use", [lambda x: x * 2, lambda x: x[0], lambda x: x[torch.tensor([0])], torch.t])
@pytest.mark.parametrize("writer", [through_dlpack, from_another_thread])
def test_a_write_that_nothing_announces_is_noticed_at_the_next_use(writer, use, size, same):
    x = torch.ones(size)
    write = writer(x)
    with nt.GradientTape() as tape:
        use(x)
        write()
        after = use(x)
    same(tape[after].op.inputs[0].data, x)
    same(tape[after].data, after)


def test_such_a_write_renews_a_sketch_too():
    x = torch.ones(5000)
    write = through_dlpack(x)
    with nt.GradientTape(max_bytes=0) as tape:
        x * 2
        write()
        x * 2
    assert [op.inputs[0].kept.stats.max for op in tape.ops] == [1, 7]


def test_a_block_ends_well_with_a_no_grad_view_of_a_weight_that_it_wrote_to():
    weight = torch.ones(3, 2, requires_grad=True)
    with nt.GradientTape() as tape, torch.no_grad():
        row = weight[0]
        row.fill_(0)
    assert tape["weight"].data.equal(weight)
