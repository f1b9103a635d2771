"""The kernel's answers to "Why?" and "Differentiate from here"."""

import base64
import io

import pytest
import torch
from PIL import Image
from torch import nn

import nbtensor as nt

from .test_what_if import ask, change
from .test_widget import in_kernel  # noqa: F401


def into(part, value):
    """The flows of a part into the op that made this value."""
    return [flow for _, _, user, flow in part["flows"] if user == value.op.index]


def flat(loss, parameters):
    grads = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
    return torch.cat([grad.flatten() for grad in grads])


def test_each_example_term_and_path_has_its_own_flows():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    x, y = torch.randn(16, 4), torch.randn(16, 1)
    y[11] = 100.0
    with nt.GradientTape() as tape:
        squares = (model(x) - y).square()
        fit = squares.mean()
        decay = model[0].weight.square().sum()
        loss = fit + 3 * decay
        loss.backward(retain_graph=True)
    answer = ask(tape.show(), "why")
    parameters = list(model.parameters())
    direction = flat(loss, parameters) / flat(loss, parameters).norm()
    of_example, of_decay = (
        float(flat(own, parameters) @ direction) for own in (squares[11, 0] / 16, 3 * decay)
    )

    first = answer["examples"][0]
    assert (first["name"], first["through"], answer["exampleCount"]) == ("example 11", "squares", 16)
    assert dict(first["inputs"]) == {"x": x[11].tolist(), "y": [100]}
    for name in "squares", "fit", "loss":
        assert into(first, tape[name]) == pytest.approx([of_example], rel=1e-4)
    assert into(first, tape["decay"]) == []
    assert into(first, tape[model[0]]) == [None, None], "a weight's flow is not split by example"

    term = answer["terms"][1]
    for name in "decay", "loss":
        assert into(term, tape[name]) == pytest.approx([of_decay], rel=1e-4)
    assert into(term, tape["fit"]) == []
    cosine = torch.cosine_similarity(flat(fit, parameters), flat(decay, parameters), 0)
    assert term["cosines"] == pytest.approx([float(cosine), 1], abs=1e-5)
    assert sum(into(answer, tape["loss"])) == pytest.approx(float(flat(loss, parameters).norm()))
    assert all(into(path, tape["loss"]) == [path["share"]] for path in answer["paths"])


def test_an_edge_that_two_terms_share_is_not_given_to_either():
    w = torch.tensor([1.0, 2.0], requires_grad=True)
    with nt.GradientTape() as tape:
        h = w * 3
        up, down = h.square().sum(), h.sum()
        (up - down).backward()
    term = ask(tape.show(), "why", value=tape[w].index, index=[1])["terms"][0]
    assert (term["share"], into(term, tape["up"]), into(term, tape["h"])) == (36, [36], [None])


@pytest.mark.parametrize("price, share", [(1e-3, pytest.approx(250, rel=1e-3)), (0.0, "inf")])
def test_the_op_that_singles_out_an_example_is_named(price, share):
    model, x = nn.Linear(1, 1), torch.tensor([[1.0], [2.0], [price], [3.0]])
    nn.init.ones_(model.weight), nn.init.zeros_(model.bias)
    with nt.GradientTape() as tape:
        price = model(x) * 1
        price.log().mean().backward()
    first = ask(tape.show(), "why", value=tape[model.bias].index)["examples"][0]
    assert (first["name"], first["share"], first["through"]) == ("example 2", share, "price.log()")


def test_an_example_is_shown_as_its_own_image_in_whichever_batch_it_is():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(8, 1))
    batches, targets = torch.zeros(6, 1, 4, 4), torch.zeros(6, 1)
    batches[5, 0, 0, 3], targets[5] = 1, 50
    with nt.GradientTape() as tape:
        for x, y in zip(batches.chunk(2), targets.chunk(2), strict=True):
            nn.functional.mse_loss(model(x), y).backward()
    answer = ask(tape.show(), "why")
    first = answer["examples"][0]
    image = Image.open(io.BytesIO(base64.b64decode(first["image"]))).convert("L")
    assert (first["name"], answer["passes"], image.getbbox()) == ("example 5", [0, 1], (3, 0, 4, 1))


def test_an_example_is_shown_as_its_own_text():
    class Tokenizer:
        def convert_ids_to_tokens(self, ids):
            return [["good", "bad", "film"][at] for at in ids]

    model, ids = nn.Embedding(3, 2), torch.tensor([[0, 2], [1, 2]])
    with nt.GradientTape() as tape:
        (model(ids).sum((1, 2)) * torch.tensor([1.0, 9.0])).sum().backward()
    tape.label(ids, "batch", "token", tokenizer=Tokenizer())
    examples = ask(tape.show(), "why")["examples"]
    assert [example["tokens"] for example in examples] == [["bad", "film"], ["good", "film"]]


def test_a_module_stands_for_its_parameters_or_else_its_output():
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh())
    with nt.GradientTape() as tape:
        (2 * model(torch.ones(4, 2))).sum().backward()
    widget = tape.show()

    def about(module, path):
        output = tape[module]
        return ask(widget, "why", module={"path": path, "op": output.op.index}, value=output.index)["total"]

    both = torch.cat([model[0].weight.grad.flatten(), model[0].bias.grad])
    assert about(model[0], "model.0") == pytest.approx(float(both.norm()))
    assert about(model[1], "model.1") == pytest.approx(2 * 12**0.5)


def test_flow_passes_a_write_that_autograd_does_not_see():
    w = torch.tensor([1.0, 2.0], requires_grad=True)
    with nt.GradientTape() as tape:
        h = w + 1
        with torch.no_grad():
            h.clamp_(max=2.5)
        (h * 5).sum().backward()
    answer = ask(tape.show(), "why", value=tape[w].index, index=[0])
    flows = {(maker, user): flow for _, maker, user, flow in answer["flows"]}
    assert flows == {(None, 0): 5, (0, 1): 5, (1, 2): 5, (2, 3): 5}


@pytest.fixture
def squares():
    x = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    with nt.GradientTape() as tape:
        y = x.square().cumsum(0)
        y.sum().backward()
    return tape


def gradient(widget, value, view="a"):
    return ask(widget, "tensor", view, value=value.index, of="gradient", **{"pass": 0})["numbers"]


def test_a_new_pass_replaces_one_views_copy_until_it_is_reset(squares):
    widget, x, y = squares.show(), squares["x"], squares["y"]
    assert ask(widget, "differentiate", open=[], value=y.index, index=[1])["start"] == "y[1]"
    assert (gradient(widget, x), gradient(widget, x, "b")) == ([2, 4, 0], [6, 8, 6])
    assert ask(widget, "why", value=x.index, index=[1])["total"] == 4
    ask(widget, "differentiate", open=[], value=y.index, index=[0])
    assert gradient(widget, x) == [2, 0, 0]

    assert ask(widget, "differentiate", open=[], value=y.index, index=[3])["error"].startswith("index [3] is")
    assert gradient(widget, x) == [2, 0, 0]
    ask(widget, "reset", open=[])
    assert gradient(widget, x) == x.grad.tolist() == [6, 8, 6]


def test_a_new_pass_and_what_if_numbers_add_up_in_either_order(squares):
    widget, x, y = squares.show(), squares["x"], squares["y"]
    change(widget, x, 5)
    assert ask(widget, "differentiate", open=[], value=y.index, index=[1])["changed"] == [x.index]
    assert gradient(widget, x) == [10, 4, 0]
    change(widget, x, 7, element=1)
    assert gradient(widget, x) == [10, 14, 0]
    note = widget._last_seen()["text/plain"]
    assert "starts at y[1]" in note and "x had been changed" in note


def test_a_loaded_tape_says_why_it_cannot_answer(squares, tmp_path):
    squares.save(tmp_path / "saved.nbtape")
    loaded = nt.load(tmp_path / "saved.nbtape")
    assert "loaded" in ask(loaded.show(), "why")["error"]
    assert "loaded" in ask(loaded.show(), "differentiate", open=[], value=0)["error"]
