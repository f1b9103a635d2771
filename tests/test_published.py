"""Numbers that others have published, and the operator samples that torch tests itself with."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import nbtensor as nt


def variables(*numbers):
    return [torch.tensor(float(number), dtype=torch.float64, requires_grad=True) for number in numbers]


def column(tape, field, names):
    return [getattr(tape[name], field).item() for name in names.split()]


def test_the_first_circuit_of_cs231n():
    """Stanford CS231n course notes, "Backpropagation, Intuitions"."""
    x, y, z = variables(-2, 5, -4)
    with nt.GradientTape() as tape:
        f = (q := x + y) * z
        f.backward()
    assert column(tape, "data", "q f") == [q.item(), f.item()] == [3, -12]
    assert column(tape, "grad", "x y z q") == [-4, -4, 3, -4]


def test_the_sigmoid_neuron_of_cs231n():
    """From the same notes, which print two decimals."""
    w, x = torch.tensor([2.0, -3.0, -3.0], requires_grad=True), torch.tensor([-1.0, -2.0], requires_grad=True)
    with nt.GradientTape() as tape:
        dot = w[:2] @ x + w[2]
        f = 1 / (1 + torch.exp(-dot))
        f.backward()
    assert column(tape, "data", "dot f") == pytest.approx([1, 0.73], abs=0.005)
    assert column(tape, "grad", "dot -dot torch.exp(-dot)") == pytest.approx([0.2, -0.2, -0.53], abs=0.005)
    assert tape[w].grad.tolist() == pytest.approx([-0.2, -0.39, 0.2], abs=0.005)
    assert tape[x].grad.tolist() == pytest.approx([0.39, -0.59], abs=0.005)


def test_the_reverse_trace_of_baydin_and_others():
    """Baydin, Pearlmutter, Radul and Siskind, "Automatic Differentiation in Machine Learning", 2018."""
    x1, x2 = variables(2, 5)
    with nt.GradientTape() as tape:
        y = x1.log() + x1 * x2 - x2.sin()
        y.backward()
    results = [op.outputs[0] for op in tape.ops]
    assert [v.data.item() for v in results] == pytest.approx([0.693, 10, 10.693, -0.959, 11.652], abs=5e-4)
    assert [v.grad.item() for v in results] == [1, 1, 1, -1, 1]
    assert column(tape, "grad", "x1 x2") == pytest.approx([5.5, 1.716], abs=5e-4)


def test_olahs_sum_over_paths():
    """Christopher Olah, "Calculus on Computational Graphs: Backpropagation", 2015."""
    a, b = variables(2, 1)
    with nt.GradientTape() as tape:
        c, d = a + b, b + 1
        (c * d).backward()
    assert column(tape, "grad", "a b") == [2, 5]
    assert {part.op.outputs[0].name: part.grad.item() for part in tape[b].contributions} == {"c": 2, "d": 3}


def test_a_step_of_mazurs_network():
    """Matt Mazur, "A Step by Step Backpropagation Example", 2015, with its weights as matrices."""
    first, second = torch.tensor(
        [[[0.15, 0.2], [0.25, 0.3]], [[0.4, 0.45], [0.5, 0.55]]], dtype=torch.float64
    )
    inputs, target = torch.tensor([[0.05, 0.1], [0.01, 0.99]], dtype=torch.float64)
    optimizer = torch.optim.SGD([first.requires_grad_(), second.requires_grad_()], lr=0.5)
    with nt.GradientTape() as tape:
        hidden = torch.sigmoid(first @ inputs + 0.35)
        output = torch.sigmoid(second @ hidden + 0.6)
        error = (target - output).square().sum() / 2
        error.backward()
        optimizer.step()
    found = [
        *tape[output].data,
        tape[error].data,
        tape[hidden].grad[0],
        tape[first].grad[0, 0],
        tape[second].grad[0, 0],
        tape[second].next.data[0, 0],
    ]
    printed = [0.75136507, 0.772928465, 0.298371109, 0.036350306, 0.000438568, 0.082167041, 0.35891648]
    assert [number.item() for number in found] == pytest.approx(printed, abs=5e-9)


def test_the_example_in_micrograds_readme():
    """Andrej Karpathy's micrograd."""
    a, b = variables(-4, 2)
    with nt.GradientTape() as tape:
        c, d = a + b, a * b + b**3
        c += c + 1
        c += 1 + c - a
        d += d * 2 + (b + a).relu()
        d += 3 * d + (b - a).relu()
        f = (c - d) ** 2
        g = f / 2
        g += 10 / f
        g.backward()
    assert column(tape, "data", "g") == pytest.approx([24.7041], abs=5e-5)
    assert column(tape, "grad", "a b") == pytest.approx([138.8338, 645.5773], abs=5e-5)


def differentiable(*nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]


def differentiate(operator, sample):
    """Each output, and each leaf with its gradient."""
    torch.manual_seed(0)
    leaves = [leaf for leaf in differentiable(sample.input, sample.args, sample.kwargs) if leaf.is_leaf]
    outputs = differentiable(operator(sample.input, *sample.args, **sample.kwargs))
    loss = sum(output.to_dense().abs().square().sum() for output in outputs)
    return outputs, dict(zip(leaves, torch.autograd.grad(loss, leaves, allow_unused=True), strict=True))


@pytest.mark.filterwarnings("ignore")
def test_an_eighth_of_the_differentiable_operators_in_torchs_database(same, audit):
    with torch.backends.__allow_nonbracketed_mutation():  # importing the database freezes torch's flags
        from torch.testing._internal.common_methods_invocations import op_db

    compared, wrong = 0, {}
    for operator in op_db[::8]:
        if not operator.supports_autograd or torch.float64 not in operator.supported_backward_dtypes("cpu"):
            continue
        try:
            sample = next(iter(operator.sample_inputs("cpu", torch.float64, requires_grad=True)))
            expected_outputs, expected_grads = differentiate(operator, sample)
            for leaf, grad in differentiate(operator, sample)[1].items():
                same(grad, expected_grads[leaf])
        except Exception:  # plain torch cannot differentiate it, or not the same way twice
            continue
        compared += 1
        try:
            with nt.GradientTape() as tape:
                outputs, grads = differentiate(operator, sample)
            for output, expected in zip(outputs, expected_outputs, strict=True):
                same(tape[output].data, expected)
            for leaf, expected in expected_grads.items():
                same(grads[leaf], expected)
                same(tape[leaf].grad if leaf in tape else None, expected)
            audit(tape)
        except Exception as error:
            wrong[operator.full_name] = repr(error)[:200]
    assert wrong == {}
    assert compared > 50
