"""Compiled code is recorded eagerly. TorchScript and `torch.func` stay connected, as one op each."""

import pytest
import torch
from torch import func, nn

import nbtensor as nt
from nbtensor.common.torch_versions import HAS_TORCHSCRIPT

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def wave(x):
    return x.sin() * 2


def names(tape):
    return [op.name for op in tape.ops]


def test_a_compiled_function_shows_its_ops(agrees):
    compiled = torch.compile(wave, backend="eager")

    def program():
        x = torch.randn(3, requires_grad=True)
        y = compiled(x)
        loss = y.sum()
        return locals()

    tape = agrees(program)
    assert names(tape) == ["randn", "sin", "mul", "sum"]
    assert tape["y"].op.source.expression == "x.sin() * 2"


def test_a_compiled_model_keeps_its_paths():
    model = torch.compile(nn.Sequential(nn.Linear(2, 2)), backend="eager")
    in_place = nn.Sequential(nn.Linear(2, 2))
    in_place.compile(backend="eager")
    with nt.GradientTape() as tape:
        in_place(model(torch.ones(2)))
    assert [op.module for op in tape.ops[1:]] == ["model.0", "in_place.0"]
    assert tape["model.0.weight"].kind == "parameter"


def test_the_compiler_rests_during_a_block_and_works_after_it():
    graphs = []
    compiled = torch.compile(lambda x: x.cos(), backend=lambda graph, inputs: graphs.append(graph) or graph)
    with nt.GradientTape():
        compiled(torch.ones(2))
    assert graphs == []
    compiled(torch.ones(2))
    assert len(graphs) == 1


def test_the_compiler_can_be_first_imported_inside_a_block(fresh_python):
    printed = fresh_python("""
        import sys, torch, nbtensor as nt
        x, graphs, unpatched = torch.ones(2), [], torch.nn.Module._call_impl
        with nt.GradientTape():
            x * 2
        print("torch._dynamo" in sys.modules)
        with nt.GradientTape() as tape:
            compiled = torch.compile(lambda x: x.sin() * 2, backend=lambda g, _: graphs.append(g) or g)
            compiled(x)
        print([op.name for op in tape.ops], len(graphs))
        compiled(x)
        print(len(graphs), torch.nn.Module._call_impl is unpatched)
    """)
    assert printed.splitlines() == ["False", "['sin', 'mul'] 0", "1 True"]


needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")


@needs_torchscript
@pytest.mark.parametrize("make", [lambda f: torch.jit.script(f), lambda f: torch.jit.trace(f, torch.ones(3))])
def test_a_torchscript_function_is_one_op(make, agrees):
    scripted = make(wave)

    def program():
        x = torch.randn(3, requires_grad=True)
        y = scripted(x)
        loss = y.sum()
        return locals()

    tape = agrees(program)
    assert names(tape) == ["randn", "wave", "sum"]
    assert (tape["y"].op.kind, tape["y"].op.inputs) == ("opaque", [tape["x"]])


@needs_torchscript
def test_the_parameters_of_a_scripted_model_get_their_gradients(same, audit):
    model, x = torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.Tanh())), torch.randn(3, 2)
    with nt.GradientTape() as tape:
        model(x).sum().backward()
    for path, parameter in model.named_parameters():
        same(tape[parameter].grad, parameter.grad)
        assert tape[parameter].name == f"model.{path}"
        assert tape[parameter] in tape.ops[0].inputs
    audit(tape)


@needs_torchscript
def test_a_write_inside_torchscript_is_seen(agrees):
    def double(x):
        x.mul_(2)
        return x.sum()

    scripted = torch.jit.script(double)

    def program():
        x = torch.randn(3, requires_grad=True)
        y = x + 0
        loss = scripted(y) + (y**2).sum()
        return locals()

    agrees(program)


@needs_torchscript
@pytest.mark.parametrize("make", [lambda m: torch.jit.script(m), lambda m: torch.jit.trace(m, torch.ones(2))])
def test_a_model_can_be_turned_into_torchscript_inside_a_block(make, same):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.randn(2)
    expected = make(model)
    with nt.GradientTape() as tape:
        scripted = make(model)
        y = scripted(x)
    same(tape[y].data, model(x))
    kinds = [[node.kind() for node in made.inlined_graph.nodes()] for made in (scripted, expected)]
    assert kinds[0] == kinds[1]


TRANSFORMS = {
    "vmap": func.vmap,
    "chunked vmap": lambda f: func.vmap(f, chunk_size=2),
    "grad": lambda f: func.grad(lambda x: f(x).sum()),
    "per-sample grad": lambda f: func.vmap(func.grad(lambda x: f(x).sum())),
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "hessian": func.hessian,
    "jvp": lambda f: lambda x: func.jvp(f, (x,), (x.detach(),))[1],
    "vjp": lambda f: lambda x: func.vjp(f, x)[1](x)[0],
    "functionalize": func.functionalize,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_gives_the_same_result_and_stays_connected(name, agrees, device):
    def program():
        x, w = torch.randn(3, requires_grad=True), torch.randn((), requires_grad=True)
        h = x * 2
        y = TRANSFORMS[name](lambda v: (v * w).sin())(h)
        loss = (y**2).sum()
        return locals()

    tape = agrees(program)
    upstream = {tape["loss"]}
    for op in reversed(tape.ops):
        if upstream.intersection(op.outputs):
            upstream.update(op.inputs)
    assert upstream >= {tape["x"], tape["w"], tape["h"]}


@pytest.mark.parametrize("name", ["vmap", "grad", "per-sample grad"])
def test_a_transform_is_one_op(name):
    x = torch.randn(3)
    with nt.GradientTape() as tape:
        y = TRANSFORMS[name](wave)(x)
    assert [(op.kind, op.inputs, op.outputs) for op in tape.ops] == [("opaque", [tape[x]], [tape[y]])]
    assert tape[y].name == "y"


def test_per_sample_gradients_of_a_model_are_unchanged(same, audit):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.randn(3, 2)
    parameters = {name: p.detach() for name, p in model.named_parameters()}
    gradients = func.vmap(func.grad(lambda p, x: func.functional_call(model, p, x).sum()), (None, 0))
    with nt.GradientTape() as tape:
        result = gradients(parameters, x)
        model(x)
    same(tape[result["0.weight"]].data, gradients(parameters, x)["0.weight"])
    assert tape[model[0].weight].name == "model.0.weight"
    audit(tape)


def test_a_tape_inside_a_transform_changes_nothing(same):
    def taped(x):
        with nt.GradientTape() as tape:
            y = wave(x).sum()
        assert str(tape)
        return y

    x = torch.randn(2, 3)
    same(func.vmap(func.grad(taped))(x), x.cos() * 2)


def test_an_exported_program_is_recorded(same, audit):
    x = torch.randn(3, 2)
    model = torch.export.export(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), (x,)).module()
    with nt.GradientTape() as tape:
        model(x).sum().backward()
    assert names(tape) == ["linear", "tanh", "sum"]
    for parameter in model.parameters():
        same(tape[parameter].grad, parameter.grad)
    audit(tape)
