import json
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import nbtensor as nt
from nbtensor.view.folds import Fold, FoldTree, Outline
from nbtensor.view.scene import build_scene


def record(program, *arguments):
    with nt.GradientTape() as tape:
        program(*arguments).sum().backward()
    tape._recording.update()
    return tape._recording


def leaf(*shape):
    return torch.full(shape, 0.5, requires_grad=True)


def titles(recording, kind):
    return [fold.name for fold in Outline(FoldTree(recording), None, None).root.walk() if fold.kind == kind]


def in_view(scene):
    """The cards of a scene's picture, in order."""
    boxes = {None}
    for fold in scene["folds"]:
        if fold["id"] in scene["open"] and fold["parent"] in boxes:
            boxes.add(fold["id"])
    items = [item for item in scene["nodes"] + scene["folds"] if item["parent"] in boxes]
    return sorted((item for item in items if item["id"] not in boxes), key=lambda item: item["at"])


def chain(turns):
    h, w = torch.ones(()), leaf()
    for _ in range(turns):
        h = torch.tanh(h * w + 1)
    return h


def cell(h, w):
    z = h * w
    return z.tanh() + h


def calls_in_a_loop(h):
    for _ in range(15):
        h = cell(h, h)
    return h


def nested_loops(h):
    for outer in range(5):
        for _ in range(4 + outer):
            h = h.sin() * 2
        h = h + 1
    return h


def branches(h):
    for turn in range(40):
        if turn % 3:
            h = h.sin()
        else:
            h = h.cos()
            h = h + 1
    return h


def until_small(h):
    while h.sum() > 2**-20:
        h = h / 2
    return h


def comprehension(h):
    return torch.stack([(h * scale).exp() for scale in range(20)])


def builtin_sum(h):
    for _ in range(6):
        h = sum([h, h, h, h, h])
    return h


def recurrent(unit, h):
    state = None
    for _ in range(50):
        state = unit(h, state)
    return state[0]


def recursion(h, depth=200):
    return recursion(h.sin() * 2, depth - 1) if depth else h


@pytest.mark.parametrize(
    ("program", "repeats"),
    [
        (lambda _: chain(1000), ["loop × 1000"]),
        (calls_in_a_loop, ["cell × 15"]),
        (nested_loops, ["loop × 5", *(f"loop × {inner}" for inner in range(4, 9))]),
        (branches, ["loop × 40"]),
        (until_small, ["loop × 20"]),
        (comprehension, ["loop × 20"]),
        (builtin_sum, ["add × 30"]),
        (partial(recurrent, nn.LSTMCell(2, 2)), ["LSTMCell × 50"]),
        (recursion, ["loop × 200"]),
        (
            nn.Sequential(*(m for _ in range(14) for m in (nn.Linear(2, 2), nn.ReLU()))),
            ["(Linear, ReLU) × 14"],
        ),
        (lambda _: chain(3), []),
    ],
)
def test_a_repeat_is_named_for_what_repeats_and_how_often(program, repeats):
    assert titles(record(program, leaf(2)), "repeat") == repeats


def test_a_loop_folds_where_python_kept_no_source():
    namespace = {}
    exec("def program(h):\n    for _ in range(50):\n        h = h.sin() * 2\n    return h", namespace)
    assert titles(record(namespace["program"], leaf()), "repeat") == ["loop × 50"]


def test_each_call_of_a_helper_is_a_fold_which_a_small_tape_has_open():
    recording = record(lambda h: cell(cell(h, h), h), leaf())
    scene = build_scene(recording)
    assert [(fold["title"], fold["first"], fold["last"]) for fold in scene["folds"]] == [
        ("cell", 0, 2),
        ("cell", 3, 5),
    ]
    assert len(scene["open"]) == 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(8), nn.Sequential(nn.Linear(8, 8), nn.GELU())

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Language(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.tokens, self.places = nn.Embedding(9, 8), nn.Embedding(9, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 9)

    def forward(self, ids):
        x = self.tokens(ids.view(-1)) + self.places(torch.arange(5))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x).view(5, 8))


@pytest.mark.parametrize("layers", [12, 40])
def test_a_language_model_reads_from_its_embeddings_to_its_loss(layers):
    model, ids = Language(layers), torch.arange(5)
    with nt.GradientTape() as tape:
        loss = nn.functional.cross_entropy(model(ids), ids)
        loss.backward()
    cards = in_view(build_scene(tape._recording))
    assert [card["title"] for card in cards if card["kind"] != "parameter"] == [
        *("ids", "tokens … places", f"Block × {layers}", "norm", "self.norm(x).view(5, 8)", "head", "loss")
    ]


def training(steps):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer, losses = torch.optim.Adam(model.parameters()), []
    batches = [torch.randn(5, 4) for _ in range(steps)]
    with nt.GradientTape() as tape:
        for batch in batches:
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return tape._recording, losses


@pytest.mark.parametrize("steps", [2, 4, 9, 20])
def test_a_training_loop_opens_with_its_first_step_in_view(steps):
    cards = in_view(build_scene(training(steps)[0]))
    assert {"model", "loss₁", "Adam.step"} <= {card["title"] for card in cards}
    assert len(cards) < 12


def test_any_turn_of_a_training_loop_opens_between_ranges_that_show_their_last_loss():
    recording, losses = training(20)
    (loop,) = [fold for fold in build_scene(recording)["folds"] if fold["title"] == "loop × 20"]
    scene = build_scene(recording, opened=[loop["id"], f"{loop['id']}#7"])
    turns = [fold for fold in scene["folds"] if fold["parent"] == loop["id"]]
    assert [turn["title"] for turn in turns] == ["turns 1–6", "turn 7", "turns 8–20"]
    assert scene["open"] == [loop["id"], turns[1]["id"]]
    shown = [scene["glances"][scene["values"][str(turn["values"][0])]["data"]] for turn in turns]
    assert [glance["numbers"] for glance in shown] == [[losses[5]], [losses[6]], [losses[19]]]


def test_one_cells_turns_leave_out_the_loops_heading_and_go_by_their_numbers():
    cell = nn.LSTMCell(2, 2)

    def program():
        state = None  # so the first call alone has several ops, and a box with the cell's name
        for item in torch.ones(1, 50, 2).transpose(0, 1):
            state = cell(item, state)
        return state[0]

    recording = record(program)
    (loop,) = [fold for fold in build_scene(recording)["folds"] if fold["title"] == "LSTMCell × 50"]
    scene = build_scene(recording, opened=[loop["id"], f"{loop['id']}#16"])
    turns = [fold["title"] for fold in scene["folds"] if fold["parent"] == loop["id"]]
    assert turns == ["turns 1–15", "turn 16", "turns 17–50"]


def test_a_bad_address_is_refused():
    with pytest.raises(ValueError, match="'block 3' is not the address of a fold"):
        build_scene(record(chain, 2), opened=["block 3"])


def random_program(seed):
    """Straight runs, loops, helpers and modules, over many leaves."""
    draw = random.Random(seed)
    lines, depth = ["def program(h):"], 1
    for _ in range(draw.choice([10, 40, 150])):
        depth = draw.randint(1, depth) if draw.random() < 0.5 else depth
        if depth < 3 and draw.random() < 0.1:
            lines.append(f"{'    ' * depth}for _ in range({draw.choice([1, 2, 5, 14])}):")
            depth += 1
        i = draw.randrange(40)
        step = draw.choice([f"h * leaves[{i}]", f"cell(h, leaves[{i}])", f"layers[{i}](h)", "h.sin()"])
        lines.append(f"{'    ' * depth}h = {step}")
    return "\n".join([*lines, "    return h"])


@pytest.mark.parametrize("seed", range(12))
def test_any_program_folds_into_a_first_picture_of_thirty_nodes_and_loses_no_op(seed, tmp_path):
    file = tmp_path / "program.py"
    file.write_text(random_program(seed))
    layers = [nn.Linear(8, 8) if i % 2 else Block() for i in range(40)]
    namespace = {"cell": cell, "leaves": [leaf(8) for _ in range(40)], "layers": layers}
    exec(compile(file.read_text(), str(file), "exec"), namespace)
    recording = record(namespace["program"], leaf(8))

    for fold in Outline(FoldTree(recording), None, None).root.walk():
        spans = (range(c.first, c.last + 1) if isinstance(c, Fold) else [c.index] for c in fold.children)
        assert [op for span in spans for op in span] == list(range(fold.first, fold.last + 1))
    scene = build_scene(recording)
    assert 2 <= len(in_view(scene)) <= 30
    ids = [item["id"] for item in scene["nodes"] + scene["folds"]]
    assert len(ids) == len(set(ids))
    op = random.Random(seed).randrange(len(recording.ops))
    assert op in [card.get("op") for card in in_view(build_scene(recording, opened=[f"op{op}"]))]


def many_passes():
    w = leaf()
    with nt.GradientTape() as tape:
        for i in range(1500):
            (w * i).backward()
    return tape._recording


def one_graph_many_passes():
    w = torch.randn(30, 30, requires_grad=True)
    with nt.GradientTape() as tape:
        y = w.sin().exp().tanh().flatten()
        for i in range(300):
            torch.autograd.grad(y, w, torch.randn(900) * i, retain_graph=True)
    return tape._recording


def written_out():
    names = random.Random(0).choices(["sin", "cos", "tanh", "atan", "abs", "neg", "erf"], k=800)
    namespace = {}
    exec("def program(h):\n" + "".join(f"    h = h.{name}()\n" for name in names) + "    return h", namespace)
    return record(namespace["program"], leaf())


def deep_model():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    return record(nn.TransformerEncoder(layer, 12), torch.randn(2, 24, 32))


@pytest.mark.parametrize("tape", [many_passes, one_graph_many_passes, written_out, deep_model])
def test_a_scene_stays_under_a_megabyte_at_any_depth(tape):
    recording = tape()
    assert len(in_view(build_scene(recording))) <= 30
    assert len(json.dumps(build_scene(recording, depth=99))) < 750_000


def test_a_loop_ten_times_as_long_makes_no_larger_a_scene():
    short, long = (len(json.dumps(build_scene(record(chain, turns), depth=99))) for turns in (400, 4000))
    assert long < 1.1 * short < 30_000


def first_titles(tape):
    return [card["title"] for card in in_view(build_scene(tape._read()))]


def test_a_helper_of_torchs_is_one_card_with_the_gradients_that_it_reads_inside():
    model, x = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(12))), leaf(4, 8)
    with nt.GradientTape() as tape:
        loss = model(x).sum()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert first_titles(tape) == ["x", "Sequential × 12", "loss", "clip_grad_norm_"]


def test_what_a_loader_does_for_one_batch_is_one_card():
    w, loader = leaf(4), DataLoader(TensorDataset(torch.ones(64, 4)), batch_size=8)
    with nt.GradientTape() as tape:
        for _, (batch,) in enumerate(loader):
            (batch @ w).sum().backward()
    assert titles(tape._read(), "helper")[:1] == ["loader"]
    assert not [title for title in first_titles(tape) if "getitem" in title]


def test_the_second_runs_of_checkpoints_fold_together_and_are_no_calls_of_the_model():
    class Net(nn.Sequential):
        def forward(self, h):
            for block in self:
                h = checkpoint(block, h, use_reentrant=True)
            return h

    model, x = Net(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(8))), leaf(2, 4)

    def step():
        model(x).sum().backward()

    with nt.GradientTape() as tape:
        step()
    assert first_titles(tape) == ["x", "loop × 8", "model(x).sum()", "checkpoint, run again × 8"]
