import copy
import functools
import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbtensor as nt
from nbtensor.api.gradient_check import check_gradients
from nbtensor.common.torch_versions import HAS_TORCHSCRIPT


def numbers(*values):
    return torch.tensor(values, dtype=torch.float64)


class Scaled(torch.autograd.Function):
    """The identity, whose gradient is off by a factor."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


def one_percent_off(fn):
    return lambda x: fn(Scaled.apply(x, 1.01))


class SineInSingle(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dtype):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().numpy().astype(np.float32)).astype(dtype))

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos(), None


WEIGHT = torch.tensor([[0.3, -1.2, 0.7], [2.0, 0.1, -0.4]])
USUAL = numbers(0.3, -1.7, 2.2)
SMOOTH = {
    "tanh": (torch.tanh, USUAL),
    "softmax": (lambda x: x.softmax(0), USUAL),
    "half": (torch.exp, USUAL.half()),
    "bfloat16": (torch.exp, USUAL.bfloat16()),
    "complex": (lambda z: z * z.conj().exp(), torch.tensor([1 + 2j, -0.5j])),
    "real to complex": (torch.fft.rfft, USUAL),
    "complex to real": (torch.abs, torch.tensor([1 + 2j, -0.5j])),
    "tiny output": (lambda x: 1e-30 * x.sin(), USUAL),
    "huge output": (lambda x: 1e30 * x.sin(), USUAL),
    "tiny input": (torch.log, numbers(1e-8, 1e-30, 1e-100)),
    "tiny square": (torch.square, numbers(1e-12, -1e-40)),
    "tiny input, usual scale": (lambda x: x.exp() - 1, numbers(1e-20, 1e-9)),
    "tiny norm": (lambda x: x / x.norm(), 1e-15 * USUAL),
    "huge input": (torch.square, numbers(1e8, -1e30, 1e100)),
    "huge input, usual scale": (torch.sin, numbers(1e6, 1e9)),
    "huge exponent": (torch.exp, numbers(600, -600)),
    "large offset": (lambda x: 1e9 + x.sin(), USUAL),
    "cancelled offset": (lambda x: (1e9 + x) - 1e9, USUAL),
    "fast wave": (lambda x: (1e6 * x).sin(), USUAL),
    "steep at zero": (lambda x: (1e12 * x).tanh(), numbers(0)),
    "slight slope": (lambda x: 1 + 1e-10 * x, USUAL),
    "beside a kink": (lambda x: x.abs() + 1, numbers(1e-7, -1e-4)),
    "beside a jump": (lambda x: x + x.floor(), numbers(1 - 1e-7, 2 + 1e-7)),
    "edge of the domain": (torch.acos, numbers(1 - 1e-8)),
    "raises nearby": (lambda x: torch.linalg.cholesky(x.diag()), numbers(1e-9, 2)),
    "masked input": (lambda x: x.softmax(0), numbers(1, -math.inf, 2)),
    "masked output": (lambda x: x.log_softmax(0), numbers(1, -math.inf, 2)),
    "skipped NaN": (torch.nansum, numbers(1, math.nan)),
    "float32 closure": (lambda x: WEIGHT @ x, USUAL),
    "cast to float32": (lambda x: x.float().sin().double(), USUAL),
    "cast to half": (lambda x: x.to(torch.half).softmax(0, dtype=torch.float32), USUAL),
    "float32 in NumPy": (lambda x: SineInSingle.apply(x, np.float32) * 3, USUAL),
    "float32 hidden in NumPy": (lambda x: SineInSingle.apply(x, np.float64) * 3, USUAL),
    "dropout": (lambda x: F.dropout(x, 0.5), torch.linspace(1, 2, 12)),
    "other generators": (lambda x: x * random.random() * np.random.rand(), USUAL),
    "writes to its input": (lambda x: x.mul_(2).sin_(), USUAL),
    "nested outputs": (lambda x: {"a": [x.sin(), x.argmax()], "b": (x.sum(), None, "text")}, USUAL),
    "sparse output": (lambda x: x.to_sparse() * 2, USUAL),
    "expanded input": (torch.sin, torch.ones(1).expand(3)),
    "checkpoint": (lambda x: checkpoint(lambda x: (WEIGHT @ x).sin(), x, use_reentrant=False), USUAL),
    "inner gradient": (lambda x: torch.autograd.grad(x.sin().sum(), x, create_graph=True), USUAL),
    "torch.func": (lambda x: torch.func.vmap(torch.func.grad(torch.sin))(x), USUAL),
}


@pytest.mark.parametrize("case", SMOOTH)
def test_a_right_gradient_agrees(case):
    report = check_gradients(*SMOOTH[case])
    assert (report.ok, report.worst.verdict) == (True, "agrees"), report


@pytest.mark.parametrize("case", SMOOTH)
def test_a_gradient_one_percent_off_is_wrong(case):
    fn, x = SMOOTH[case]
    report = check_gradients(one_percent_off(fn), x)
    assert (report.ok, report.worst.verdict) == (False, "wrong"), report
    assert not report


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: x.softmax(0).sum() - 1, USUAL),
        (lambda x: 1e8 * (x.sin() ** 2 + x.cos() ** 2), USUAL),
        (lambda x: x / x - 1, USUAL),
        (lambda x: x**3, numbers(0)),
        (lambda x: x**1.5, numbers(0)),
        (torch.sigmoid, numbers(20, 25, 30, 40, -40)),
        (lambda x: 1 - x.sigmoid(), numbers(25, 30, 35, 50)),
        (torch.relu, numbers(-1e-7, -1e-3)),
        (torch.round, numbers(0.49, 100.3, 1e6 + 0.3)),
        (F.gelu, numbers(-7.25, -7.75, -8.31)),
        (lambda x: x.softmax(0), numbers(40, 0, -3)),
        (F.softshrink, numbers(0, 0.1)),
    ],
)
def test_a_slope_of_zero_or_nearly_raises_no_alarm(fn, x):
    report = check_gradients(fn, x)
    assert (report.ok, report.worst.verdict) == (True, "agrees"), report


def test_the_jacobians_are_those_of_mathematics():
    x = torch.tensor([0.5, 2.0, -1.0])
    report = check_gradients(lambda matrix, vector: matrix @ vector, WEIGHT, x)
    expected = {"matrix": torch.block_diag(x, x).double(), "vector": WEIGHT.double()}
    assert report.jacobians.keys() == expected.keys()
    for name, pair in report.jacobians.items():
        torch.testing.assert_close(pair, (expected[name], expected[name]))


def test_the_worst_element_is_named_in_the_functions_words():
    factors = numbers(1, 1.01, 1, 1, 1, 2).view(2, 3)
    worst = check_gradients(lambda a, table: a + 3 * Scaled.apply(table, factors), 1.0, WEIGHT).worst
    assert (worst.input, worst.output) == ("table[1, 2]", "output[1, 2]")
    assert (worst.autograd, worst.difference) == pytest.approx((6, 3))


@pytest.mark.parametrize(
    ("fn", "x", "verdict", "sides"),
    [
        (torch.relu, numbers(1, 0), "kink", (0, 1)),
        (torch.abs, numbers(0, 2), "kink", (-1, 1)),
        (torch.max, numbers(3, 3, 3), "kink", (0, 1)),
        (lambda x: x.max(0).values.exp(), numbers(1, 1), "kink", (0, math.e)),
        (torch.norm, numbers(0, 0), "kink", (-1, 1)),
        (lambda x: 1e-20 * x.relu(), numbers(0), "kink", (0, 1e-20)),
        (torch.floor, numbers(2), "jump", (0, 0)),
        (lambda x: x.sign() + 2 * x, numbers(0), "jump", (2, 2)),
    ],
)
def test_kinks_and_jumps_are_named_and_pass(fn, x, verdict, sides):
    report = check_gradients(fn, x)
    assert (report.ok, report.worst.verdict) == (True, verdict), report
    assert (report.worst.left, report.worst.right) == pytest.approx(sides, rel=1e-5, abs=1e-30)


def test_a_kink_does_not_excuse_a_wrong_gradient_elsewhere():
    report = check_gradients(one_percent_off(torch.relu), numbers(0, 1))
    assert (report.ok, report.worst.verdict, report.worst.input) == (False, "wrong", "x[1]")


def test_a_slope_outside_a_kinks_two_sides_is_wrong():
    assert check_gradients(one_percent_off(lambda x: x.where(x >= 0, 0)), numbers(0)).worst.verdict == "wrong"


def test_a_straight_through_gradient_is_not_the_true_one():
    worst = check_gradients(lambda x: x + (x.round() - x).detach(), numbers(0.3, 1.47)).worst
    assert (worst.verdict, worst.autograd, worst.difference) == ("wrong", 1, pytest.approx(0, abs=1e-9))


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: x.detach().sin(), USUAL),
        (lambda x: x.sum().item(), USUAL),
        (lambda x: (x.sin(), x.data * 2), USUAL),
        (lambda x: 1e12 + x.detach(), USUAL),
        (lambda x: x.detach().exp() - 1, numbers(1e-20)),
        (math.sin, 0.5),
    ],
)
@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_a_detached_path_is_a_missing_gradient(fn, x):
    report = check_gradients(fn, x)
    assert (report.ok, report.worst.verdict) == (False, "missing"), report


def test_a_partly_detached_path_is_wrong():
    worst = check_gradients(lambda x: x * x.detach(), 3.0).worst
    assert (worst.verdict, worst.autograd, worst.difference) == ("wrong", 3, pytest.approx(6))


def test_a_nan_gradient_of_a_smooth_function_is_wrong():
    worst = check_gradients(lambda x: torch.where(x > 0, x.sqrt(), 2 * x), numbers(4, -1)).worst
    assert (worst.verdict, worst.input, worst.output) == ("wrong", "x[1]", "output[1]")
    assert math.isnan(worst.autograd)


@pytest.mark.parametrize(("fn", "at"), [(torch.sqrt, 0), (torch.log, 0), (torch.log, -1), (torch.exp, 1000)])
def test_a_point_outside_the_domain_is_not_called_right_or_wrong(fn, at):
    report = check_gradients(fn, numbers(1, at))
    assert (report.ok, report.worst.verdict, report.worst.output) == (False, "undefined", "output[1]"), report


def test_a_slope_lost_in_rounding_is_not_called_right_or_wrong():
    report = check_gradients(lambda x: 1e17 + x, USUAL)
    assert (report.ok, report.worst.verdict) == (False, "unresolved")


def test_a_backward_that_ignores_the_gradient_from_above_fails():
    @nt.custom_gradient
    def square(x):
        return x * x, lambda upstream: 2 * x

    report = check_gradients(square, 3.0)
    assert not report.ok
    assert "gradient from above" in str(report)


class Producer:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("x", [0.5, np.float32(0.5), np.full(2, 0.5)[::-1], Producer(np.full(2, 0.5))])
def test_numbers_arrays_and_dlpack_producers_are_inputs(x):
    autograd, differences = check_gradients(torch.sin, x).jacobians["input"]
    assert autograd[0, 0] == pytest.approx(math.cos(0.5))
    assert differences[0, 0] == pytest.approx(math.cos(0.5))


def test_integers_and_other_things_pass_through_and_nests_are_opened():
    def loss(batch, dim, reduction):
        return F.nll_loss(batch["logits"][0].log_softmax(dim), batch["labels"], reduction=reduction)

    report = check_gradients(loss, {"logits": [WEIGHT], "labels": np.array([2, 0])}, 1, "sum")
    assert report.ok
    assert list(report.jacobians) == ["batch['logits'][0]"]


@pytest.mark.parametrize(
    ("fn", "number"), [(F.dropout, 0.5), (F.leaky_relu, 0.1), (Scaled.apply, 1.0), (pow, 2.0)]
)
def test_a_float_that_is_a_setting_stays_one(fn, number):
    report = check_gradients(fn, USUAL, number)
    assert (report.ok, len(report.jacobians)) == (True, 1), report
    assert "plain number" in str(report)


def test_a_float_beside_a_tensor_is_checked():
    assert check_gradients(lambda x, b: x * Scaled.apply(b, 2), USUAL, 0.5).worst.input == "b"


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Tanh())
        self.register_buffer("mean", torch.zeros(4))
        self.calls = 0

    def forward(self, points):
        self.calls += 1
        self.hidden = self.layers(points)
        self.mean = self.mean + 1
        return self.hidden * self.calls + self.mean

    def loss(self, points):
        return self(points).square().mean()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("way", ["module", "method", "input", "closure"])
def test_a_module_is_checked_and_left_as_it_was(way, dtype):
    model, x = Drifting().to(dtype), torch.randn(5, 3, dtype=dtype, requires_grad=True)
    model.layers[0].bias.requires_grad_(False)
    model.loss(x).backward()
    tensors = lambda: [x, x.grad, model.state_dict(), model.layers[0].weight.grad, torch.get_rng_state()]  # noqa: E731
    before, hidden = copy.deepcopy(tensors()), model.hidden
    arguments, prefix = {
        "module": ((model, x), ""),
        "method": ((model.loss, x), ""),
        "input": ((lambda points, net: net(points), x, model), "net."),
        "closure": ((lambda points: model(points), x), None),
    }[way]

    report = check_gradients(*arguments)

    assert report.ok, report
    parameters = [] if prefix is None else [prefix + name for name, _ in model.named_parameters()]
    assert list(report.jacobians) == ["points", *parameters]
    torch.testing.assert_close(tensors(), before, rtol=0, atol=0)
    assert (model.calls, model.hidden is hidden, model.layers[0].bias.requires_grad) == (1, True, False)
    assert torch.get_default_dtype() == torch.float32


def test_a_wrong_gradient_of_a_parameter_is_found():
    class Layer(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight, Scaled.apply(self.bias, 1.01))

    report = check_gradients(Layer(3, 1), USUAL)
    assert (report.ok, report.worst.input) == (False, "bias[0]")


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 2),
        lambda: nn.TransformerEncoderLayer(4, 2, 3),
        lambda: nn.Sequential(nn.Conv1d(3, 2, 2), nn.ReLU(inplace=True), nn.MaxPool1d(2)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2)).eval(),
    ],
)
def test_torchs_own_layers_pass(make):
    layer, x = make(), torch.randn(2, 3, 4)
    assert (report := check_gradients(layer, x)), report
    assert (report := check_gradients(lambda x: layer(x), x)), report


def test_a_custom_backward_may_use_a_float32_closure_and_write_to_its_gradient():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, x):
            ctx.save_for_backward(weight)
            return 2 * weight @ x

        @staticmethod
        def backward(ctx, grad):
            grad[:] = 2 * grad
            return None, grad @ ctx.saved_tensors[0]

    assert check_gradients(lambda x: Product.apply(WEIGHT, x), USUAL).ok


def test_closed_over_tensors_and_generators_are_left_as_they_were():
    total, generator = torch.zeros(3), torch.Generator().manual_seed(1)
    states = generator.get_state(), random.getstate(), np.random.get_state()[1].copy()

    def noisy(x):
        return total.add_(x * torch.rand(3, generator=generator) * random.random() * np.random.rand())

    assert check_gradients(noisy, USUAL).ok
    assert not total.any() and not total.requires_grad
    assert generator.get_state().equal(states[0]) and random.getstate() == states[1]
    assert (np.random.get_state()[1] == states[2]).all()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_surrounding_mode_does_not_matter(context):
    layer = nn.Linear(3, 2)
    with context():
        x = torch.randn(3)
        assert check_gradients(layer, x).ok
        assert not check_gradients(one_percent_off(layer), x).ok


def test_inside_a_tapes_block_it_records_nothing():
    x, layer = torch.tensor([1.0, 2.0], requires_grad=True), nn.Linear(2, 1)
    with nt.GradientTape() as tape:
        y = x * x
        assert check_gradients(layer, y).ok
        assert not check_gradients(one_percent_off(lambda z: z * y), y).ok
        total = y.sum()
    assert [op.name for op in tape.ops] == ["mul", "sum"]
    assert tape.gradient(total, x).tolist() == [2, 4]


def test_an_overridden_gradient_is_the_one_checked():
    with nt.override_gradient({"sin": lambda upstream, x: upstream * x.sin()}):
        assert check_gradients(lambda x: x.sin(), USUAL).worst.verdict == "wrong"


def test_other_threads_keep_the_default_dtype():
    with ThreadPoolExecutor(1) as other:
        theirs = set()

        def fn(x):
            theirs.add(other.submit(lambda: torch.ones(1).dtype).result())
            return x.sin()

        assert check_gradients(fn, USUAL).ok
    assert theirs == {torch.float32}


@pytest.mark.parametrize("numbers", [(), (0.5,)])
def test_a_global_cache_holds_what_an_ordinary_call_leaves(numbers):
    table = functools.cache(lambda size: torch.arange(size * size).view(size, size).div(7).cos())
    assert check_gradients(lambda x, scale=1: table(len(x)) @ x * scale, USUAL.float(), *numbers).ok
    torch.testing.assert_close(table(3), table.__wrapped__(3), rtol=0, atol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(3),
        lambda: torch.arange(9).view(3, 3) / 7,
        lambda: torch.ones(3, 3, dtype=torch.bool) * 0.1,
        lambda: torch.tensor([[0.1] * 3] * 3),
        lambda: torch.randn(3, 3, requires_grad=True),
        lambda: torch.normal(0.0, 1.0, (3, 3)),
        lambda: nn.Linear(3, 3).weight,
    ],
)
def test_a_tensor_that_the_function_makes_is_in_double_precision(make):
    report = check_gradients(lambda x: make() @ x, USUAL)
    assert report.ok and "float32" not in repr(report)


def filled_in_float32(x):
    out = torch.FloatTensor(3)
    out[:] = x * x
    return out


@pytest.mark.parametrize("fn", [filled_in_float32, lambda x: x.type(torch.FloatTensor) ** 2 + x])
def test_a_part_that_stays_in_float32_is_not_taken_for_a_wrong_gradient(fn):
    report = check_gradients(fn, USUAL)
    assert report.ok and "works in float32" in repr(report)


def test_python_numbers_that_the_function_puts_in_a_tensor_keep_their_digits():
    report = check_gradients(lambda x: x * torch.tensor(0.1), USUAL)
    assert report.jacobians["x"][0][0, 0].item() == 0.1


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_tensor_that_torchscript_makes_is_in_double_precision():
    @torch.jit.script
    def fn(x):
        return (torch.eye(len(x)) @ x).sin()

    assert check_gradients(fn, USUAL).ok


def test_the_functions_own_error_comes_through():
    with pytest.raises(ZeroDivisionError):
        check_gradients(lambda x, y: 1 / 0, USUAL, 0.5)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_is_checked_as_fn_and_refused_in_a_closure():
    scripted = torch.jit.script(nn.Linear(3, 2))
    assert check_gradients(scripted, USUAL).ok
    with pytest.raises(TypeError, match="fn must be able to run in float64"):
        check_gradients(lambda x: scripted(x), USUAL)


def locked():
    layer = nn.Linear(3, 1)
    layer.lock = threading.Lock()
    return layer


DRAWS = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((USUAL, torch.sin), TypeError, "fn must be a function or a module, not Tensor"),
        ((torch.sin,), TypeError, "inputs must include a floating"),
        ((torch.sin, torch.arange(3)), TypeError, "inputs must include a floating"),
        ((lambda x: x, USUAL, USUAL), TypeError, r"inputs must fit fn\(x\)"),
        ((lambda x: x, np.array(["a"])), TypeError, "x must be an array of numbers"),
        ((lambda x: x, USUAL.to_sparse()), TypeError, "x must be a dense tensor"),
        ((lambda x: x, USUAL.to("meta")), TypeError, "x must be a dense tensor"),
        ((torch.argmax, USUAL), TypeError, "fn must return floating.*torch.int64"),
        ((lambda x: None, USUAL), TypeError, "fn must return floating.*NoneType"),
        ((locked(), USUAL), TypeError, "fn must be a module that copy.deepcopy can copy"),
        ((nn.LazyLinear(2), USUAL), ValueError, "LazyLinear that has no parameters yet"),
        ((lambda x: x * DRAWS.random(), USUAL), ValueError, "fn must give the same result"),
        (
            (lambda x: 1 / 0, torch.zeros(1).expand(10**12)),
            ValueError,
            "x has 1,000,000,000,000.*at most 5,000",
        ),
        ((nn.Linear(100, 100), torch.zeros(100)), ValueError, "weight has 10,000"),
        ((torch.sin, torch.zeros(2000)), ValueError, "1,000,000 entries"),
    ],
)
def test_wrong_arguments_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        check_gradients(*arguments)
