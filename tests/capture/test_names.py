"""Values go by the user's own words, however the code is written."""

import types
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import nbtensor as nt


@pytest.fixture
def x():
    return torch.tensor([1.0, 2.0, 3.0, 4.0], requires_grad=True)


def made(tape):
    return [value.name for op in tape.ops for value in op.outputs]


def given(tape):
    return [value.name for value in tape.values if value.op is None]


@pytest.fixture
def names_in(run_file):
    """The names of the results of a function's body, whose variables are gone when the block ends."""

    def run(body):
        lines = "".join(f"    {line}\n" for line in body.split("\n"))
        block = "x = torch.ones(4)\nwith nt.GradientTape() as tape:\n    body(x)\n"
        return made(run_file(f"def body(x):\n{lines}{block}".encode())["tape"])

    return run


@pytest.mark.parametrize(
    ("body", "names"),
    [
        ("y = x * 2", ["y"]),
        ("y = torch.tanh(x * 2 + 1)", ["x * 2", "x * 2 + 1", "y"]),
        ("y = (x + 1) * (x - 1)", ["x + 1", "x - 1", "y"]),
        ("y = -x.T", ["x.T", "y"]),
        ("y: torch.Tensor = x * 2", ["y"]),
        ("y = z = x * 2", ["y"]),
        ("y = x * 2\nz = y", ["y"]),
        ("y = x * 2\ny = y + 1", ["y", "y"]),
        ("y = x * 2\ny += 1\ny.relu_()\ny[0] = 0", ["y"] * 4),
        ("y = 0\ny += x", ["y"]),
        ("y = x.clone().add_(1)", ["x.clone()", "y"]),
        ("y = (x * 2).contiguous()", ["y"]),
        ("y = torch.ones(2).requires_grad_()", ["y"]),
        ("y = torch.nn.Parameter(torch.ones(2))", ["torch.ones(2)", "y"]),
        ("y = torch.Tensor([1, 2]) * 2", ["y"]),
        ("a, b = x * 2, x * 3", ["a", "b"]),
        ("a, (b, c) = x * 2, (x * 3, x * 4)", ["a", "b", "c"]),
        ("[a, b] = x.chunk(2)", ["a", "b"]),
        ("a, b, c, d = x", ["a", "b", "c", "d"]),
        ("a, *rest, z = x.unbind()", ["a", "rest[0]", "rest[1]", "z"]),
        ("best, _ = x.max(0)", ["best", "x.max(0).indices"]),
        ("best = x.max(0)", ["best.values", "best.indices"]),
        ("best = x.max(0).values", ["best", "x.max(0).indices"]),
        ("best = x.max(0)[0]", ["best", "x.max(0).indices"]),
        ("parts = x.chunk(2)", ["parts[0]", "parts[1]"]),
        ("parts = [x * 2, x * 3]", ["parts[0]", "parts[1]"]),
        ("z = (y := x * 2) + 1", ["y", "z"]),
        ("if (total := x.sum()) > 0:\n    pass", ["total", "(total := x.sum()) > 0"]),
        ("y = x * 2 if x.sum() > 0 else x", ["x.sum()", "x.sum() > 0", "y"]),
        ("y = None or x * 2", ["y"]),
        ("y = x.sum().item()", ["x.sum()"]),
        ("y = float(x.sum())", ["x.sum()"]),
        ("n = len(x * 2)", ["x * 2"]),
        ("shape = (x * 2).shape", ["x * 2"]),
        ("body.cache = x * 2", ["body.cache"]),
        ("cache = {}\ncache['h'] = x * 2", ["cache['h']"]),
        ("out = []\nout.append(x * 2)", ["x * 2"]),
        ("a = x * 2; b = a + 1; c = b + 1", ["a", "b", "c"]),
        ("a = x * 2; b = x * 2", ["a", "b"]),
        ("for _ in range(2): x = x * 2", ["x", "x"]),
        ("for row in x.view(2, 2):\n    pass", ["x.view(2, 2)", "row", "row"]),
        ("ys = [x * k for k in range(2)]", ["x * k", "x * k"]),
        ("q, k = (x * n for n in range(2))", ["q", "k"]),
        ("q, k = map(torch.sin, (x, x))", ["q", "k"]),
        ("total = sum(x * k for k in range(2))", ["x * k", ..., "x * k", "total"]),
        ("y = (\n    x\n    .exp()\n    .sum()\n)", ["x.exp()", "y"]),
        ("y = torch.add(\n    x * 2,  # twice\n    1,\n)", ["x * 2", "y"]),
        ("y = x \\\n    * 2", ["y"]),
        ("θ = x * 2; größe = (θ + 1).sum()", ["θ", "θ + 1", "größe"]),
        ("'🙂'; y = (x + 1) * 2", ["x + 1", "y"]),
        ("text = f'{x.sum():.1f}'", ["x.sum()"]),
        ("def f(v):\n    return v * 2\ny = f(x)", ["y"]),
        ("def f(v):\n    return v * 2\ny = f(f(x))", ["v * 2", "y"]),
        ("def f(v):\n    return v * 2, v * 3\na, b = f(x)", ["a", "b"]),
        ("def f(v):\n    inner = v * 2\n    return inner\ny = f(x)", ["inner"]),
        ("def f(v):\n    return (v * 2).shape\ny = f(x)", ["v * 2"]),
        ("f = lambda v: v * 2\ng = lambda v: f(v)\ny = g(x)", ["y"]),
        ("@torch.no_grad()\ndef f(v):\n    return v * 2\ny = f(x)", ["y"]),
        ("def f(v):\n    yield v * 2\nys = list(f(x))", ["v * 2"]),
        ("y = torch.nn.functional.softmax(x, 0)", ["y"]),
        ("y = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.ReLU())(x)", [..., "y"]),
        ("class Box:\n    def __init__(self):\n        self.h = x * 2\nbox = Box()", ["self.h"]),
        ("class Box:\n    def __init__(self, v):\n        v * 2\nbox = Box(x)", ["v * 2"]),
    ],
)
@pytest.mark.filterwarnings("ignore:The use of `x.T`")
def test_a_result_goes_by_its_variable_or_else_its_expression(body, names, names_in):
    found = names_in(body)
    assert len(found) == len(names), found
    assert found == [own if name is ... else name for name, own in zip(names, found, strict=True)]


def test_the_steps_of_a_builtin_sum_do_not_all_take_its_variables_name(names_in):
    assert names_in("total = sum([x, x, x])").count("total") == 1


def test_a_result_of_torchs_own_python_code_goes_by_its_variable(names_in):
    found = names_in("normal = torch.distributions.Normal(x, x)\nscore = normal.log_prob(x)")
    assert found[-1] == "score"
    assert (found.count("score"), found.count("normal")) == (1, 0)


def test_a_tensor_from_outside_goes_by_the_expression_that_first_used_it():
    @dataclass(slots=True)
    class Settings:
        rate: torch.Tensor

    one = torch.ones
    plain, batch, weights, pair = one(1), {"image": one(1)}, [one(1), one(1)], namedtuple("P", "w")(one(1))
    state, settings = types.SimpleNamespace(inner=types.SimpleNamespace(h=one(1))), Settings(one(1))
    with nt.GradientTape() as tape:
        plain * batch["image"]
        state.inner.h.add(other=pair.w)
        for index in range(2):
            weights[index] + plain
        plain * settings.rate
    names = [
        "plain",
        "batch['image']",
        "state.inner.h",
        "pair.w",
        "weights[0]",
        "weights[1]",
        "settings.rate",
    ]
    assert [name.replace('"', "'") for name in given(tape)] == names


def test_the_items_of_a_list_from_outside_go_by_their_places():
    rows = [torch.ones(1), torch.ones(1)]
    with nt.GradientTape() as tape:
        torch.stack(rows)
    assert given(tape) == ["rows[0]", "rows[1]"]


def test_the_input_of_a_model_goes_by_the_users_name_not_torchs():
    model, images = nn.Sequential(nn.ReLU()), torch.ones(2)
    with nt.GradientTape() as tape:
        model(images)
    assert given(tape) == ["images"]


def test_a_tensor_from_numpy_goes_by_its_variable(x):
    array = x.detach().numpy()
    with nt.GradientTape() as tape:
        data = torch.from_numpy(array)
        data * 2
    assert tape[data].name == "data"


def test_a_gradient_that_is_read_goes_by_its_owner(x):
    with nt.GradientTape() as tape:
        x.sum().backward()
        x.grad * 2
    assert tape.ops[-1].inputs[0].name == "x.grad"


def test_naming_runs_none_of_the_users_code():
    class Counting(dict):
        reads = 0

        @property
        def tensor(self):
            Counting.reads += 1
            return torch.from_numpy(array)

        def __missing__(self, key):
            return self.tensor

    array, source = torch.ones(1).numpy(), Counting()
    with nt.GradientTape() as tape:
        source.tensor + 1
        source["key"] + 1
    assert given(tape)[0] == "source.tensor"
    assert Counting.reads == 2


def test_two_tensors_that_swap_names_keep_the_ones_that_they_were_given(x):
    with nt.GradientTape() as tape:
        a, b = x * 2, x * 3
        a, b = b, a
    assert made(tape) == ["a", "b"]


def test_a_name_is_the_same_whether_or_not_the_tape_was_read_on_the_way(x):
    def record(read):
        with nt.GradientTape() as tape:
            hidden = torch.distributions.Normal(x, 1).log_prob(x)
            read(tape)
            first, second = (hidden * 2).chunk(2)
            read(tape)
            (first + second).sum().backward()
        return [value.name for value in tape.values]

    assert record(str) == record(id)


def test_code_without_source_is_named_from_its_variables_and_ops(x):
    namespace = {"nt": nt, "x": x}
    exec("with nt.GradientTape() as tape:\n    y = (x * 2).sum()\n    y.backward()", namespace)
    tape = namespace["tape"]
    assert (tape[x].name, tape["y"].op.name) == ("x", "sum")
    assert "mul" in made(tape)[0]


@pytest.mark.parametrize(
    ("header", "newline", "encoding"),
    [
        ("", "\r\n", "utf-8"),
        ("", "\r", "utf-8"),
        ("", "\n", "utf-8-sig"),
        ("# coding: latin-1\n", "\n", "latin-1"),
        ("\f\n# \u2028\n", "\n", "utf-8"),
    ],
    ids=["CRLF", "CR", "byte order mark", "Latin-1", "odd line breaks"],
)
def test_names_do_not_depend_on_how_the_file_is_encoded(header, newline, encoding, run_file):
    source = f"{header}é = torch.ones(1)\nwith nt.GradientTape() as tape:\n\tà = (é + 1) * (é\n\t\t+ 2)"
    tape = run_file(source.replace("\n", newline).encode(encoding))["tape"]
    assert made(tape) == ["é + 1", "é + 2", "à"]
    assert tape.ops[0].source.text == "à = (é + 1) * (é"


def test_an_inner_tapes_derivatives_are_named_as_it_returns_them():
    x, w, unused = (torch.full((2, 2), size, requires_grad=True) for size in (1.0, 2.0, 3.0))
    with nt.GradientTape() as outer:
        with nt.GradientTape(persistent=True) as inner:
            y = x**3 * w**2
        slope = inner.gradient(y, x)
        _, by_w = inner.gradient(y, [unused, w])
        keyed = inner.gradient(y, {"x": x})
        whole = inner.jacobian(y, x)
        rows = inner.batch_jacobian(y, x)
    names = [outer[tensor].name for tensor in (slope, by_w, keyed["x"], whole, rows)]
    assert names == ["slope", "by_w", "keyed['x']", "whole", "rows"]


def passed_on(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@passed_on
def doubled(x):
    return x * 2


def test_an_argument_goes_by_its_callers_name_and_is_found_by_both():
    def step(batch):
        return doubled(x=batch)

    images = torch.ones(2)
    with nt.GradientTape() as tape:
        step(images)
    assert tape[images].name == "images"
    assert tape["x"] is tape["images"] is tape[images]


def test_an_argument_keeps_its_own_name_where_the_caller_has_only_an_index():
    parameters = [torch.ones(2)]
    with nt.GradientTape() as tape:
        doubled(*parameters)
    assert tape[parameters[0]].name == "x"


def test_a_tensor_that_is_assigned_to_another_variable_keeps_its_first_name():
    w, start = torch.ones(2), torch.zeros(2)
    with nt.GradientTape() as tape:
        h = w
        state, _ = start, None
        h = h * state
    assert [value.name for value in tape.values] == ["w", "start", "h"]
    assert tape["h"] is tape[h] and tape["state"] is tape[start]
