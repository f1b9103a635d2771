"""What `why` says where it cannot split a gradient, or the question is wrong."""

import io
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nbtensor as nt


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4)).double()


@pytest.fixture
def x():
    return torch.randn(5, 3, generator=torch.Generator().manual_seed(1)).double()


def projected(losses, parameters):
    grads = (torch.autograd.grad(loss, parameters, retain_graph=True) for loss in losses)
    each = torch.stack([torch.cat([grad.flatten() for grad in parts]) for parts in grads])
    return each @ F.normalize(each.sum(0), dim=0)


def test_a_bad_question_is_named(model, x):
    with nt.GradientTape() as tape:
        model(x).sum().backward()
    for arguments, error, words in [
        (("nothing",), KeyError, "nothing"),
        ((3,), TypeError, "not by int"),
        ((x,), ValueError, "No backward pass reached x"),
        (("model.1",), ValueError, "has no parameters"),
        ((model, 0), ValueError, "index needs one tensor"),
        (("model.0.weight", 0), IndexError, "1 position, for model.0.weight, whose shape is 4 × 3"),
        (("model.0.weight", (0, 3)), IndexError, "out of range"),
        (("model.0.weight", (0, slice(2))), TypeError, "an integer for each axis"),
        (("model.0.bias", 1.0), TypeError, "an integer for each axis"),
    ]:
        with pytest.raises(error, match=words):
            tape.why(*arguments)
    with pytest.raises(IndexError, match="has 1 backward pass"):
        tape.why(pass_index=1)
    with pytest.raises(ValueError, match="k must be at least 0"):
        tape.why().paths(-1)
    assert tape.why("model.0.weight", torch.tensor([-1, 1])).total == model[0].weight.grad[3, 1]


def test_a_tape_that_cannot_be_replayed_says_why(model, x):
    with nt.GradientTape() as forward_only:
        model(x)
    with pytest.raises(ValueError, match="No backward pass is on this tape"):
        forward_only.why()
    with nt.GradientTape() as tape:
        model(x).sum().backward()
    tape.save(file := io.BytesIO())
    file.seek(0)
    loaded = nt.load(file)
    for question in loaded.why, lambda: loaded.differentiate("model"):
        with pytest.raises(nt.ReplayError, match="loaded from a file"):
            question()
    with pytest.warns(UserWarning), nt.GradientTape(max_ops=2) as cut:
        model(x).sum().backward()
    with pytest.raises(nt.ReplayError, match="max_ops"):
        cut.why()


def test_an_unchanged_parameter_stands_in_for_its_copy(x):
    wide = nn.Sequential(nn.Linear(3, 300), nn.Linear(300, 300)).double()
    expected = projected(wide(x).square().sum(1), list(wide.parameters()))
    with nt.GradientTape(max_bytes=100_000) as tape:
        wide(x).square().sum().backward()
    assert tape[wide[1].weight].data is None and tape[wide[1].weight].gradients[0].total is None
    assert_close(tape.why().examples, expected)
    torch.optim.SGD(wide.parameters(), lr=0.1).step()
    with pytest.raises(nt.ReplayError, match=r"wide\.1\.weight, whose numbers the tape did not keep"):
        tape.why()


def test_a_hook_that_changed_the_gradient_is_named(model, x):
    def record(hook):
        with nt.GradientTape() as tape:
            hidden = model[0](x)
            hidden.register_hook(hook)
            model[2](model[1](hidden)).sum().backward()
        return tape

    seen = []
    assert len(record(seen.append).why().examples) == 5 and len(seen) == 1
    tape = record(lambda grad: 1e-9 * grad)
    with pytest.raises(nt.ReplayError, match="The hook on hidden changed"):
        tape.why()
    assert len(tape.why(model[2]).examples) == 5
    model[1].register_full_backward_hook(lambda module, grads, _: (2 * grads[0],))
    with nt.GradientTape() as tape:
        model(x).sum().backward()
    with pytest.raises(nt.ReplayError, match=r"The backward hook of model\.1 changed"):
        tape.why()


def test_a_gradient_that_the_ops_do_not_give_is_refused(model, x):
    with nt.GradientTape() as tape:
        loss = model(x).sum()
    (loss + model[0].weight.square().sum()).backward()
    with pytest.raises(nt.ReplayError, match=r"model\.0\.weight.*a use outside the block"):
        tape.why()


@pytest.mark.parametrize("rule", [lambda g: g.clamp(min=0), lambda g: g.clamp(-0.1, 0.1), lambda g: -g])
def test_shares_of_an_overridden_gradient_add_up_to_the_recorded_one(model, x, rule):
    with nt.GradientTape() as tape, nt.override_gradient({"tanh": rule}):
        model(x).square().sum().backward()
    why = tape.why()
    recorded = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
    assert_close(why.examples.sum(), recorded)
    assert why.total == pytest.approx(recorded) == sum(term.share for term in why.terms)


def test_an_override_around_the_block_is_replayed_too(model, x):
    with nt.override_gradient({"tanh": lambda g: -g}), nt.GradientTape() as tape:
        loss = model(x).sum()
        loss.backward()
    bias = model[0].bias
    assert_close(tape.why(bias).examples.sum(), bias.grad.norm())
    assert_close(tape.differentiate(loss)[bias].grad, bias.grad)
    assert_close(tape.what_if({x: x})[bias].grad, bias.grad)


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.numpy() * ctx.saved_tensors[0].cos().numpy())


class Once(ThroughNumpy):
    backward = staticmethod(torch.autograd.function.once_differentiable(ThroughNumpy.backward))


def ctc(y):
    targets, lengths = torch.ones(5, 1).long(), torch.ones(5).long()
    return F.ctc_loss(
        y.view(5, 2, 2).log_softmax(2).transpose(0, 1), targets, 2 * lengths, lengths, 0, "none"
    )


@pytest.mark.parametrize(
    ("name", "function"), [("ThroughNumpy", ThroughNumpy.apply), ("Once", Once.apply), ("ctc_loss", ctc)]
)
def test_examples_and_terms_are_cut_before_an_op_that_has_no_tangent(model, x, name, function):
    def parts():
        y = model(x)
        return function(y).view(5, -1).sum(1), y.square().sum(1)

    parameters = list(model.parameters())
    examples, terms = projected(sum(parts()), parameters), projected(map(sum, parts()), parameters)
    with nt.GradientTape() as tape:
        errors, sizes = parts()
        fit, size = errors.sum(), sizes.sum()
        (fit + size).backward()
    why = tape.why()
    assert_close(why.examples, examples)
    assert [term.share for term in why.terms] == pytest.approx(terms.tolist())
    assert why.through("size") == pytest.approx(terms[1])
    assert sum(path.share for path in why.paths(20)) == pytest.approx(why.total)
    with pytest.raises(nt.ReplayError, match=f"through fit is unknown. It comes after {name}"):
        why.through("fit")
    assert f"not measured after {name}" in str(why)


def test_a_value_inside_a_reentrant_checkpoint_is_not_said_to_have_no_flow(model, x):
    with nt.GradientTape() as tape:
        checkpoint(model, x.requires_grad_(), use_reentrant=True).sum().backward()
    with pytest.raises(nt.ReplayError, match="use_reentrant=False"):
        tape.why().through("model.1")


def test_a_zero_gradient_is_explained_by_where_its_flow_stops_or_cancels(model, x):
    a = torch.tensor(2.0, requires_grad=True)
    with nt.GradientTape() as tape:
        up = 3 * a
        down = a * -3
        (up + down).exp().backward()
    why = tape.why("a")
    assert (why.total, why.through("up"), sorted(path.share for path in why.paths())) == (0, 3, [-3, 3])
    assert len(why.notes) == 1 and "cancels in add" in why.notes[0] and "-3 through down" in why.notes[0]
    with nt.GradientTape() as tape:
        (model(x) - 100).relu().sum().backward()
    why = tape.why()
    assert why.total == 0 and why.examples.tolist() == [0] * 5
    assert len(why.notes) == 1 and "stops at relu" in why.notes[0]


def test_a_question_inside_a_block_or_under_a_mode_records_nothing(model, x):
    with nt.GradientTape() as tape:
        model(x).square().sum().backward()
        steps, expected = len(tape.steps), str(tape.why())
        with torch.inference_mode(), torch.autocast("cpu"):
            assert str(tape.why()) == expected
        tape.differentiate("model")
    assert len(tape.steps) == steps


def test_the_report_has_the_largest_shares_and_keeps_names_as_text(x):
    model = nn.ModuleDict({"<b>": nn.Linear(3, 1), "other": nn.Linear(3, 1)}).double()
    x[3] *= 100
    with nt.GradientTape() as tape:
        fit, size = model["<b>"](x).square().sum(), model["other"](x).abs().sum()
        (fit + size).backward()
    why = tape.why()
    assert "Example 3 gives 100% of it. The term fit gives 100% of it." in str(why)
    assert why.ranking[0]["example"] == 3 and "–" in str(why.layers())
    for html in why._repr_html_(), why.layers()._repr_html_(), why.paths()._repr_html_():
        assert "&lt;b&gt;" in html and "<b>" not in html


def test_tables_go_to_pandas_as_rows(model, x, monkeypatch):
    with nt.GradientTape() as tape:
        loss = model(x).sum()
        loss.backward()
    why = tape.why()
    total = pytest.approx(why.total)
    assert why.terms.to_pandas().to_dict("records") == [{"term": "loss", "share": total, "norm": total}]
    assert why.to_pandas().to_dict("records")[-1] == {
        "name": "loss",
        "op": "sum",
        "module": "",
        "flow": total,
    }
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        why.ranking.to_pandas()


def test_the_work_for_examples_does_not_grow_with_the_batch(model):
    def calls(batch):
        with nt.GradientTape() as tape:
            model(torch.randn(batch, 3).double()).square().sum().backward()
        with torch.profiler.profile() as profile:
            assert len(tape.why().examples) == batch
        return sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events())

    assert 0 < calls(4) == calls(64)


def test_a_pass_of_autograd_grad_after_the_block_adds_nothing():
    w = torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        loss = (w * 3).sum()
        loss.backward(retain_graph=True)
    torch.autograd.grad(loss, w)
    assert tape.why(w, 0).total == w.grad[0] == 3


def test_examples_of_stacked_micro_batches_are_never_merged():
    model, stacked = nn.Linear(2, 1), torch.randn(2, 3, 2)
    with nt.GradientTape() as tape:
        for x in stacked:
            model(x).square().sum().backward()
    with pytest.raises(nt.ReplayError, match="rows of stacked"):
        tape.why().examples.tolist()
    assert tape.why(pass_index=1).examples.shape == (3,)
