"""A user finds a weight, a module or a line where they look for it, with the right numbers."""

import copy
import importlib.util
import textwrap

import pytest
import torch
from torch import nn

import nbtensor as nt
from nbtensor.export.moment import Moment
from nbtensor.export.picture import Picture
from nbtensor.view.requests import answer
from nbtensor.view.scene import build_scene
from nbtensor.view.search import search

from .test_folds import in_view


def titles(scene):
    return [card["title"] for card in in_view(scene)]


def shown(scene, item):
    return scene["values"][str(item["values"][0])]


def numbers(scene, row):
    return torch.tensor(scene["glances"][row]["numbers"])


def mlp():
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))


def train(model, x, steps):
    """The first layer's weight and gradient at each step."""
    optimizer, seen = torch.optim.Adam(model.parameters(), lr=0.1), []
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        seen.append((model[0].weight.tolist(), model[0].weight.grad.tolist()))
        optimizer.step()
    return seen


@pytest.mark.parametrize(("steps", "step"), [(2, 1), (30, 0), (30, 1), (30, 17)])
def test_a_weight_hangs_under_its_layer_in_every_step_with_that_steps_gradient(steps, step):
    model, x = mlp(), torch.randn(5, 2)
    weight, grad = map(torch.tensor, train(copy.deepcopy(model), x, steps)[step])
    with nt.GradientTape() as tape:
        train(model, x, steps)
    layer = [op for op in tape.ops if op.module == "model.0"][step]
    hit = search(tape._read(), "0.weight", start=layer.index)["hits"][0]
    assert (hit["kind"], hit["op"]) == ("leaf", layer.index)

    scene = build_scene(tape._read(), opened=[f"op{layer.index}"])
    card = Picture(scene).card_of(layer.index).hanging[0]
    value = shown(scene, card.item)
    assert (card.item["title"], card.item["label"]) == ("model.0.weight", "parameter")
    (gradient,) = value["gradients"]
    torch.testing.assert_close(numbers(scene, value["data"]), weight.flatten())
    torch.testing.assert_close(numbers(scene, gradient["total"]), grad.flatten())


def descend(steps):
    w = torch.tensor(1.0, requires_grad=True)
    with nt.GradientTape() as tape:
        for _ in range(steps):
            (w * w).backward()
            with torch.no_grad():
                w -= 0.25 * w.grad
            w.grad = None
    return tape._read()


def test_every_card_of_a_weight_has_its_gradient_whichever_turn_is_open():
    recording = descend(30)
    square = [op for op in recording.ops if op.differentiable][6]
    scene = build_scene(recording, opened=[f"op{square.index}"])
    cards = [shown(scene, card) for card in in_view(scene) if card["title"] == "w"]
    found = [(numbers(scene, w["data"]), numbers(scene, w["gradients"][0]["total"])) for w in cards]
    assert found == [(2.0**-step, 2 * 2.0**-step) for step in (0, 6, 7)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(2, 3, bias=False), nn.Linear(3, 1)

    def forward(self, x):
        return self.last(self.first(x).relu())


@pytest.mark.parametrize(
    ("build", "title", "layer"), [(Net, "Net", "first"), (None, "constructors", "model.0")]
)
def test_a_model_built_in_the_block_starts_open_and_its_constructors_folded(build, title, layer):
    x = torch.randn(5, 2)
    with nt.GradientTape() as tape:
        model = Net() if build else nn.Sequential(nn.Linear(2, 3, bias=False), nn.Tanh(), nn.Linear(3, 1))
        loss = model(x).sum()
        loss.backward()
    scene = build_scene(tape._read())
    assert {title, layer, f"{layer}.weight", "loss"} <= set(titles(scene))
    assert not [card for card in in_view(scene) if card.get("label") in ("empty", "kaiming_uniform_")]
    hit = search(tape._read(), f"{layer}.weight")["hits"][0]
    assert (hit["kind"], tape.ops[hit["op"]].name) == ("leaf", "linear")


class Attention(nn.Module):
    def forward(self, x):
        mixed = x * 2
        weights = x.softmax(0)
        return mixed, weights


def test_a_folded_module_shows_its_main_output_and_not_its_last_op():
    attention, x = Attention(), torch.randn(3, requires_grad=True)
    with nt.GradientTape() as tape:
        mixed, weights = attention(x)
        (mixed * 3 + weights).sum().backward()
    scene = build_scene(tape._read(), depth=0)
    (fold,) = scene["folds"]
    assert fold["path"] == "attention"
    torch.testing.assert_close(numbers(scene, shown(scene, fold)["data"]), mixed.detach())


@pytest.fixture
def library(tmp_path):
    (file := tmp_path / "site-packages" / "fitting.py").parent.mkdir()
    code = """\
        import torch

        def collate(rows):
            return torch.stack([row.float() for row in rows]).contiguous()

        def log(total, loss):
            loss = loss.detach()
            return total + torch.where(loss.isnan(), 0, loss)

        def squared_error(output):
            error = output.square().mean()
            return error

        def compute_loss(model, batch):
            return squared_error(model(batch))

        def fit(model, optimizer, data, with_closure):
            total = torch.zeros(())
            for rows in data:
                batch = collate(rows)

                def closure():
                    optimizer.zero_grad()
                    loss = compute_loss(model, batch)
                    loss.backward()
                    return loss

                loss = optimizer.step(closure) if with_closure else closure()
                total = log(total, loss)
                total = total.clone()
                if not with_closure:
                    optimizer.step()
    """
    file.write_text(textwrap.dedent(code))
    spec = importlib.util.spec_from_file_location("fitting", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize("with_closure", [False, True])
def test_a_trainers_first_picture_is_one_step_with_its_bookkeeping_folded(library, with_closure):
    model, data = mlp(), [list(torch.randn(4, 2)) for _ in range(2)]
    optimizer = torch.optim.Adam(model.parameters())
    with nt.GradientTape() as tape:
        library.fit(model, optimizer, data, with_closure)
    expected = {"total₀", "collate", "model", "squared_error", "bookkeeping", "Adam.step", "turn 2"}
    assert set(titles(build_scene(tape._read()))) == expected


def test_an_op_in_a_library_has_the_calls_that_lead_to_it_from_the_users_line(library):
    model, x = mlp(), torch.randn(4, 2)
    with nt.GradientTape() as tape:
        cost = library.compute_loss(model, x)
    scene = build_scene(tape._read())

    def code(span):
        excerpt = scene["excerpts"][span["excerpt"]]
        return excerpt["lines"][span["start"][0] - excerpt["first"]][span["start"][1] : span["end"][1]]

    frames = [scene["sites"][scene["opSites"][-1]]]
    while "caller" in frames[-1]:
        frames.append(scene["calls"][frames[-1]["caller"]])
    assert [code(frame["span"]) for frame in frames] == [
        "output.square().mean()",
        "squared_error(model(batch))",
        "library.compute_loss(model, x)",
    ]
    assert tape[cost].name == "cost" and tape["error"] is tape[cost]


def passes(count, size):
    w = torch.ones(size, requires_grad=True)
    with nt.GradientTape() as tape:
        for turn in range(count):
            (w * (turn + 1)).sum().backward()
    return tape._read()


def gradient_after_pass(recording, index, opened=None):
    """What the card of the first input shows."""
    scene = build_scene(recording, opened=opened)
    moment = Moment(recording, Picture(scene), recording.passes[index].position + 2)
    return moment.reading(scene["values"]["0"], "gradient").preview


def test_a_number_has_its_gradient_in_each_of_fifty_passes():
    recording = passes(50, ())
    assert [gradient_after_pass(recording, index)["numbers"] for index in (0, 9, 49)] == [[1], [10], [50]]


def test_a_pass_that_a_scene_omits_is_said_to_be_missing_and_comes_on_request():
    recording = passes(400, 2)
    assert gradient_after_pass(recording, 0)["numbers"] == [1, 1]
    assert gradient_after_pass(recording, 9) == {"missing": "not loaded"}
    assert gradient_after_pass(recording, 9, ["pass9"])["numbers"] == [10, 10]


def test_a_gradient_is_measured_in_the_newest_pass_so_far():
    request = {"by": "gradient", "spans": [[0, 0], [20, 20]], "values": [0], "pass": 9}
    assert answer(passes(50, ()), "measure", request)["figures"] == [1, None, 10]


@pytest.mark.parametrize("clear", [None, "none", "zero"])
def test_a_scene_says_why_grad_differs_from_the_gradient_that_it_shows(clear, tmp_path):
    w = torch.tensor([0.0, 2.0], requires_grad=True)
    for _ in range(2):
        if clear and w.grad is not None:
            w.grad = None if clear == "none" else w.grad.zero_()
        with nt.GradientTape() as tape:
            (w**4 / 2).sum().backward()
    tape.save(tmp_path / "t.nbtape")
    for recording in (tape._read(), nt.load(tmp_path / "t.nbtape")._read()):
        is_explained = any("`w.grad` held already" in note for note in build_scene(recording)["notes"])
        assert is_explained == (not torch.equal(w.grad, tape[w].grad)) == (clear is None)
