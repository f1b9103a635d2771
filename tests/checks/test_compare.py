"""Two tapes are paired op by op, and the first difference is named."""

import copy
import math

import pytest
import torch
from torch import nn

import nbtensor as nt


def record(program, *arguments, **options):
    with nt.GradientTape(**options) as tape:
        program(*arguments).backward()
    return tape


def leaf(*numbers):
    return torch.tensor(numbers, requires_grad=True)


def neuron(x, w, scale=2, activation=torch.tanh):
    z = x * w
    h = activation(z)
    y = h * scale
    loss = y.sum()
    return loss  # noqa: RET504


def neuron_tape(**options):
    return record(lambda x, w: neuron(x, w, **options), torch.tensor([1.0, 2.0]), leaf(0.5, -0.25))


def fit(model, x):
    return model(x).float().square().mean()


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4))


def test_a_tape_agrees_with_a_second_run():
    report = nt.compare(neuron_tape(), neuron_tape())
    assert (bool(report), report.ok, report.first, report.differences) == (True, True, None, [])
    assert str(report) == "The tapes agree. 6 values and 5 gradients are equal."


def test_an_edit_is_found_at_its_line_with_its_size_and_what_follows():
    report = nt.compare(neuron_tape(), neuron_tape(scale=3))
    first = report.first
    assert not report
    assert (first.kind, first.name, first.source.text) == ("value", "y", "y = h * scale")
    assert (first.largest, first.relative) == pytest.approx((math.tanh(0.5), 1 / 3))
    assert [(d.kind, d.name) for d in report.differences[1:]] == [("gradient", name) for name in "hzw"]
    assert "first differ at y" in str(report) and f"line {first.source.line}: y = h * scale" in str(report)


def test_a_what_if_first_differs_at_what_was_changed():
    tape = neuron_tape()
    report = nt.compare(tape, tape.what_if({"w": [0.5, 1.0]}))
    assert (report.first.name, report.first.largest) == ("w", 1.25)
    assert "1 of 2 elements differs. At [1] it is -0.25 in a, and 1 in b." in str(report)


def test_a_gradient_that_differs_alone_is_blamed_on_the_op_that_sent_it():
    def program(w):
        bent = w.sin()
        return (w.exp() + bent + w.cos()).sum()

    right = record(program, leaf(1.0, 2.0))
    with nt.override_gradient({"sin": lambda upstream, x: upstream}):
        wrong = record(program, leaf(1.0, 2.0))
    (only,) = nt.compare(right, wrong).differences
    assert (only.kind, only.name, only.op.name, only.pass_index) == ("gradient", "w", "sin", 0)


def test_lower_precision_agrees_by_default_and_differs_under_a_tighter_tolerance(model):
    x = torch.randn(8, 16)
    full = record(fit, model, x)
    cast = record(lambda net, x: fit(net, x.bfloat16()), copy.deepcopy(model).bfloat16(), x)
    mixed = record(torch.autocast("cpu")(fit), model, x)
    double = record(fit, copy.deepcopy(model).double(), x.double())
    for other in cast, mixed, double:
        assert nt.compare(full, other).ok, nt.compare(full, other)
    assert "Passed over: 2 casts" in str(nt.compare(full, cast))
    assert nt.compare(full, cast, rtol=1e-5).first.name == "model.0.weight"
    assert nt.compare(full, mixed, rtol=1e-5).first.op.module == "model.0"
    assert not nt.compare(full, double, rtol=0)
    assert nt.compare(full, mixed, rtol=0, atol=1)


def test_a_device_agrees_with_the_cpu(model, device):
    x = torch.randn(8, 16, device="cpu")
    here = record(fit, copy.deepcopy(model).cpu(), x)
    assert nt.compare(here, record(lambda net: fit(net, x.to(device)), model.to(device)))


def test_an_overflow_in_half_precision_is_a_difference():
    def program(x):
        squares = x * x
        return squares.sum()

    report = nt.compare(
        record(program, leaf(1.0, 300.0)), record(lambda x: program(x.half()), leaf(1.0, 300.0))
    )
    assert (report.first.name, report.first.largest) == ("squares", math.inf)


@pytest.mark.parametrize(
    ("ours", "theirs", "ok"),
    [
        ([math.nan, math.inf, 1.0], [math.nan, math.inf, 1.0000001], True),
        ([math.nan, 1.0], [1.0, math.nan], False),
        ([math.inf], [-math.inf], False),
        ([1e-30, 2e-30], [1e-30, 3e-30], False),
        ([1e6, 1.0], [1e6, 2.0], False),
        ([1j, 2], [-1j, 2], False),
        ([2**60], [2**60 + 1], False),
        ([True], [False], False),
        ([], [], True),
    ],
)
def test_what_counts_as_equal(ours, theirs, ok):
    def tape_of(x):
        with nt.GradientTape() as tape:
            x.flip(0)
        return tape

    report = nt.compare(tape_of(torch.tensor(ours)), tape_of(torch.tensor(theirs)))
    assert report.ok == ok
    assert ("agree" in str(report), "agree" in report._repr_html_()) == (ok, ok)


def test_a_gradient_that_is_nothing_but_rounding_is_no_difference():
    model, x = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 1)), torch.randn(32, 6)
    double = record(fit, copy.deepcopy(model).double(), x.double())
    single = record(fit, model, x)
    assert 0 < single["0.bias"].grad.abs().max() < 1e-6
    assert nt.compare(single, double), nt.compare(single, double)


def test_another_op_is_a_difference_of_structure_and_the_rest_is_still_compared():
    report = nt.compare(neuron_tape(), neuron_tape(activation=torch.relu))
    assert [(d.kind, d.name) for d in report.differences[:3]] == [
        ("structure", "h"),
        ("value", "h"),
        ("value", "y"),
    ]
    assert "Only a runs tanh; only b runs relu" in str(report)


def test_a_layer_put_in_does_not_upset_the_pairing_of_those_after_it(model):
    x = torch.randn(8, 16)
    longer = nn.Sequential(model[0], nn.Tanhshrink(), *model[1:])
    report = nt.compare(record(fit, model, x), record(fit, longer, x))
    assert [d.op.name for d in report.differences if d.kind in ("structure", "shape")] == ["tanhshrink"]
    assert [d for d in report.differences if d.kind == "value" and d.a.kind == "parameter"] == []


def test_extra_ops_in_a_long_loop_are_each_found_once():
    def chain(h, noisy):
        for turn in range(1500):
            h = h * 0.999 + 0.001
            if turn in noisy:
                h * 2
        return h.sum()

    report = nt.compare(record(chain, leaf(2.0), ()), record(chain, leaf(2.0), (3, 700, 1499)))
    assert [(d.kind, d.a, d.b.name) for d in report.differences] == [("structure", None, "h * 2")] * 3


def test_swapped_operands_are_no_difference():
    x, w = torch.tensor([1.0, 2.0]), leaf(3.0, 4.0)
    assert nt.compare(record(lambda: (x * w).sum()), record(lambda: (w * x).sum()))


def test_shapes_lost_gradients_and_missing_passes_are_reported():
    x, w = torch.tensor([1.0, 2.0]), leaf(0.5, -0.25)
    wider = nt.compare(neuron_tape(), record(neuron, torch.ones(3), leaf(1.0, 2.0, 3.0)))
    assert (wider.first.kind, wider.first.name, wider.first.largest) == ("shape", "x", None)
    (extra,) = nt.compare(neuron_tape(), record(neuron, leaf(1.0, 2.0), w)).differences
    assert (extra.kind, extra.name) == ("gradient", "x")
    with nt.GradientTape() as forward:
        neuron(x, w)
    assert "a has 1 backward pass, and b has 0" in str(nt.compare(neuron_tape(), forward))


def test_numbers_that_were_not_kept_are_never_called_equal():
    traced = nt.trace(lambda x, w: neuron(x, w).backward(), torch.ones(2), leaf(1.0, 1.0))
    report = nt.compare(neuron_tape(), traced)
    assert (report.ok, report.differences, len(report.unchecked)) == (False, [], 11)
    assert "Not compared" in str(report)


def test_tensors_past_max_bytes_are_compared_by_their_statistics():
    x, w = torch.linspace(1, 2, 5000), leaf(0.5)
    sketched = record(neuron, x, w, max_bytes=0)
    assert sketched["z"].data is None
    for other in record(neuron, x, w), record(neuron, x, w, max_bytes=0):
        report = nt.compare(sketched, other)
        assert not report.ok and not report.differences and "by statistics alone" in str(report)
    assert nt.compare(sketched, record(neuron, x.flip(0), w, max_bytes=0)).first.name == "x"
    report = nt.compare(sketched, record(neuron, x, w, 3, max_bytes=0))
    assert f"y. Its maximum is {2 * math.tanh(1):.4g} in a, and {3 * math.tanh(1):.4g} in b" in str(report)


def test_the_users_words_stay_text_in_a_notebook():
    def program(named):
        return named["<b>"].sum()

    html = nt.compare(*(record(program, {"<b>": leaf(1.0, x)}) for x in (2.0, 3.0)))._repr_html_()
    assert "&lt;b&gt;" in html and "<b>" not in html
    assert html.count("<img") == 3


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match=r"b must be a tape, not str.*nt\.load"):
        nt.compare(neuron_tape(), "run.nbtape")
    with pytest.raises(ValueError, match="rtol must be at least 0"):
        nt.compare(neuron_tape(), neuron_tape(), rtol=-1)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", [torch.complex32, torch.float8_e4m3fn, torch.uint16])
def test_rare_dtypes_compare(dtype):
    def cast(number):
        x = torch.tensor([1.0, number]).to(dtype)
        with nt.GradientTape() as tape:
            x.clone()
        return tape

    assert nt.compare(cast(2), cast(2)).ok
    assert nt.compare(cast(2), cast(8)).first.largest == 6


def test_a_mask_of_each_dtypes_lowest_number_is_no_difference_but_an_overflow_is():
    def run(dtype, number=1):
        with nt.GradientTape() as tape:
            torch.full((2,), torch.finfo(dtype).min, dtype=dtype) - number
        return tape

    assert nt.compare(run(torch.float32), run(torch.float64)).ok
    assert nt.compare(run(torch.float32), run(torch.float16)).ok
    assert nt.compare(run(torch.float32, 300), run(torch.float16, 300)).first.op.name == "sub"


def test_equal_numbers_show_no_difference_when_only_one_tape_kept_them():
    torch.manual_seed(0)
    x = torch.randn(100, 80)

    def run(x, **options):
        with nt.GradientTape(**options) as tape:
            torch.ones_like(x * 2, dtype=torch.long), x > 0
        return tape

    by_column = x.T.contiguous().T
    assert nt.compare(run(x), run(by_column, max_bytes=0), rtol=0).differences == []
    assert nt.compare(run(x), run(x.flip(0), max_bytes=0), rtol=0).differences


def test_buffers_that_are_views_as_a_loaded_models_are_bring_no_bases_onto_the_tape():
    norm, x = nn.BatchNorm1d(3), torch.randn(4, 3)
    loaded = copy.deepcopy(norm)
    for name, buffer in norm.named_buffers():
        setattr(loaded, name, buffer.flatten().clone().view(buffer.shape))
    a, b = record(fit, norm, x), record(fit, loaded, x)
    assert [value.name for value in a.values] == [value.name for value in b.values]
    assert nt.compare(a, b).ok


def test_outputs_are_paired_by_name_where_only_one_side_wrote_to_a_base():
    def run(mean):
        variance = torch.ones(3)
        with nt.GradientTape() as tape:
            nn.functional.batch_norm(torch.eye(3), mean, variance, training=True)
        return tape

    assert nt.compare(run(torch.zeros(1, 3)[0]), run(torch.zeros(3))).differences == []


def swept(tangent, function=torch.sin):
    x = torch.tensor([1.0, 2.0])
    with nt.ForwardAccumulator(x, tangent) as tape:
        y = function(x)  # noqa: F841
    return tape


def test_tangents_are_compared(tmp_path):
    same = nt.compare(swept([1.0, 0.0]), swept([1.0, 0.0]))
    assert same.ok and "2 values, 0 gradients and 2 tangents are equal" in repr(same)

    swept([1.0, 3.0]).save(tmp_path / "b.nbtape")
    report = nt.compare(swept([1.0, 0.0]), nt.load(tmp_path / "b.nbtape"))
    assert [(found.kind, found.name) for found in report.differences] == [("tangent", "x"), ("tangent", "y")]
    assert report.differences[1].largest == pytest.approx(3 * abs(math.cos(2)))
    assert "first differ at the tangent of x" in repr(report)
    assert "the tangent of x" in report._repr_html_()


def test_a_tangent_that_only_one_tape_has_is_a_difference():
    x = torch.tensor([1.0, 2.0])
    with nt.GradientTape() as plain:
        x.sin()
    assert nt.compare(plain, swept(1.0)).first.detail == "only b gives it a tangent"


def test_tapes_whose_forward_mode_failed_do_not_agree():
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, grad: grad * 2))

    report = nt.compare(swept(1.0, Once.apply), swept(2.0, Once.apply))
    assert not report.ok and not report.differences and "no tangents were compared" in repr(report)
