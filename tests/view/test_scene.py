import json

import msgspec
import pytest
import torch
from torch import nn

import nbtensor as nt
from nbtensor.recording import Step
from nbtensor.view.requests import answer
from nbtensor.view.scene import build_scene
from nbtensor.view.schema import Scene


def scene_of(tape, **options):
    """As the viewer gets it. Converting it to the schema checks each type, and drops any undeclared key."""
    scene = json.loads(json.dumps(build_scene(tape._recording, **options), allow_nan=False))
    assert msgspec.convert(scene, Scene) == scene
    return scene


def value(scene, name):
    return next(value for value in scene["values"].values() if value["name"] == name)


def node(scene, title):
    return next(node for node in scene["nodes"] if node["title"] == title)


def number(scene, glance):
    (only,) = scene["glances"][glance]["numbers"]
    return only


def leaf(number):
    return torch.tensor(number, requires_grad=True)


def small_model():
    inner = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    return nn.Sequential(nn.Linear(3, 4), inner, nn.Linear(4, 2))


def test_the_runs_spell_out_the_timeline():
    x = leaf(2.0)
    with nt.GradientTape() as tape:
        for _ in range(2):
            x.cos()
            (x.exp() * x.sin().detach() + x).backward()
    steps = [
        (phase, pass_index, first + i * stride)
        for phase, pass_index, first, count, stride in scene_of(tape)["runs"]
        for i in range(count)
    ]
    assert steps == [(step.phase, step.pass_index, step.op.index) for step in tape.steps]


def test_contributions_arrive_at_their_ops_backward_steps_and_add_up():
    w = leaf(0.5)
    with nt.GradientTape() as tape:
        (w.sin() + w.exp()).backward()
    scene = scene_of(tape)
    (gradient,) = value(scene, "w")["gradients"]
    arrivals = gradient["arrivals"]
    assert [tape.steps[arrival["at"] - 1].op.name for arrival in arrivals] == ["exp", "sin"]
    assert [number(scene, arrival["sum"]) for arrival in arrivals] == [w.exp().item(), w.grad.item()]
    assert (gradient["first"], gradient["last"]) == (5, 6)


def test_a_hooks_result_is_the_total_and_a_root_has_its_seed_from_the_start_of_the_pass():
    w = leaf(0.5)
    start = torch.tensor(7.0)
    with nt.GradientTape() as tape:
        h = w * 2
        h.register_hook(lambda grad: grad * 10)
        y = h * 3
        y.backward(start)
    scene = scene_of(tape)
    (seed,), (hooked,) = value(scene, "y")["gradients"], value(scene, "h")["gradients"]
    assert (seed["seeded"], seed["first"], number(scene, seed["total"])) == (True, 3, 7)
    assert number(scene, hooked["arrivals"][-1]["sum"]) == 21
    assert number(scene, hooked["total"]) == w.grad.item() / 2


def test_each_pass_has_its_own_gradient():
    w = leaf(3.0)
    with nt.GradientTape() as tape:
        (w * 2).backward()
        (w * 5).backward()
    scene = scene_of(tape)
    assert [number(scene, gradient["total"]) for gradient in value(scene, "w")["gradients"]] == [2, 5]


def test_only_edges_that_autograd_can_follow_carry_gradients():
    w, x = leaf(2.0), torch.tensor(3.0)
    with nt.GradientTape() as tape:
        y = w * x
        y.backward()
    scene = scene_of(tape)
    edges = {edge["source"]: edge for edge in scene["edges"]}
    from_w, from_x = edges[node(scene, "w")["id"]], edges[node(scene, "x")["id"]]
    assert (from_w["carries"], from_x["carries"], from_x["flows"]) == (True, False, [])
    assert number(scene, from_w["flows"][0]["glance"]) == w.grad.item()


def test_constants_sit_in_their_op_without_torchs_defaults():
    x, labels = torch.ones(2, 3), torch.tensor([0, 1])
    with nt.GradientTape() as tape:
        a = 1 - x
        b = a[:, 1:]
        c = nn.functional.cross_entropy(b, labels, reduction="sum")
        c.sum(dim=0).softmax(0)
    ops = [node for node in scene_of(tape)["nodes"] if node["kind"] == "op"]
    assert [op["label"] for op in ops] == ["1 −", "getitem", "cross_entropy", "sum", "softmax"]
    assert [op["constants"] for op in ops] == ["", "[:, 1:]", "reduction='sum'", "dim=0", "dim=0"]


def test_a_tensor_made_in_the_block_is_a_leaf_and_a_grad_is_not_there_at_the_start():
    with nt.GradientTape() as tape:
        w = torch.tensor(2.0, requires_grad=True)
        (w * w).backward()
        w.grad * 0.1
    scene = scene_of(tape)
    assert (node(scene, "w")["kind"], node(scene, "w")["at"]) == ("leaf", 1)
    assert node(scene, "w.grad")["at"] == len(tape.steps)


def test_modules_fold_unless_they_are_one_op_and_an_optimiser_stays_shut():
    model, x = small_model(), torch.ones(5, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with nt.GradientTape() as tape:
        model(x).sum().backward()
        optimizer.step()
    scene = scene_of(tape)
    outer, step, inner = scene["folds"]
    assert [outer["title"], step["kind"], inner["title"]] == ["model", "optimizer", "model.1"]
    assert outer["id"] in scene["open"]
    assert step["id"] not in scene["open"]
    assert outer["id"] in [card["parent"] for card in scene["nodes"] if card["title"] == "model.2.weight"]
    assert scene["values"][str(inner["values"][0])]["shape"] == [5, 4]
    assert scene_of(tape, depth=0)["open"] == []
    assert set(scene_of(tape, depth=2)["open"]) == {outer["id"], step["id"], inner["id"]}


def test_a_long_loop_makes_a_small_scene_whose_turns_open_on_request():
    w = leaf(1.0001)
    with nt.GradientTape() as tape:
        h = torch.tensor(1.0)
        for _ in range(5000):
            h = h * w
        h.backward()
    scene = scene_of(tape)
    assert len(json.dumps(scene)) < 300_000
    (gradient,) = value(scene, "w")["gradients"]
    assert sum(arrival["count"] for arrival in gradient["arrivals"]) == 5000
    assert number(scene, gradient["arrivals"][-1]["sum"]) == pytest.approx(w.grad.item(), rel=1e-4)

    scene = answer(tape._recording, "scene", {"open": ["op4321"]})
    (found,) = [node for node in scene["nodes"] if node.get("op") == 4321]
    data = scene["values"][str(found["values"][0])]["data"]
    assert number(scene, data) == pytest.approx(w.item() ** 4321, rel=1e-4)


def test_a_thousand_passes_make_a_small_scene_that_says_what_it_left_out():
    w = leaf(1.0)
    with nt.GradientTape() as tape:
        for i in range(1500):
            (w * i).backward()
    scene = scene_of(tape)
    assert len(json.dumps(scene)) < 400_000
    shown = scene["values"][str(tape[w].index)]
    omitted = [index for first, last in shown["omitted"] for index in range(first, last + 1)]
    assert sorted(omitted + [gradient["pass"] for gradient in shown["gradients"]]) == list(range(1500))


def test_an_op_with_thousands_of_inputs_counts_those_that_are_not_drawn():
    many = list(torch.rand(3000))
    with nt.GradientTape() as tape:
        torch.stack(many)
    scene = scene_of(tape)
    assert len(scene["edges"]) == 3000 - node(scene, "torch.stack(many)")["undrawn"] < 30


def test_a_failed_op_has_its_error_and_input_shapes():
    a, b = torch.ones(2, 3), torch.ones(4, 5)
    with pytest.raises(RuntimeError) as caught, nt.GradientTape() as tape:
        a @ b
    scene = scene_of(tape)
    assert node(scene, "a @ b")["failure"]["shapes"] == ["2 × 3", "4 × 5"]
    assert str(caught.value) in scene["errors"][0]


def test_a_gradient_that_a_failed_pass_left_unfinished_stays_a_partial_sum():
    w = leaf(1.0)
    with pytest.raises(RuntimeError), nt.GradientTape() as tape:
        b = w.exp()
        c = b + w * 3
        b.add_(1)
        c.backward()
    scene = scene_of(tape)
    assert value(scene, "w")["gradients"][0]["last"] > len(tape.steps)
    assert scene["errors"][0].startswith("Backward failed at exp")


@pytest.mark.parametrize(("requires_grad", "advice"), [(False, "requires_grad=True"), (True, ".backward()")])
def test_a_tape_without_gradients_says_how_to_get_them(requires_grad, advice):
    x = torch.ones(2, requires_grad=requires_grad)
    with nt.GradientTape() as tape:
        x * 2
    assert advice in " ".join(scene_of(tape)["notes"])


def test_code_without_source_text_has_nodes_and_no_excerpt():
    namespace = {"nt": nt, "x": leaf(1.0)}
    exec("with nt.GradientTape() as tape:\n    (x * 2).backward()", namespace)
    scene = scene_of(namespace["tape"])
    assert (len(scene["nodes"]), scene["excerpts"], scene["sites"][0]["span"]) == (2, [], None)


def test_a_site_points_at_its_expression_in_an_excerpt_of_a_long_file():
    named = {"🙂": leaf(1.0)}
    with nt.GradientTape() as tape:
        len("🙂"), named["🙂"].exp()
    scene = scene_of(tape)
    span = scene["sites"][0]["span"]
    excerpt = scene["excerpts"][span["excerpt"]]
    line = excerpt["lines"][span["start"][0] - excerpt["first"]]
    assert line[span["start"][1] : span["end"][1]] == 'named["🙂"].exp()'
    assert sum(len(excerpt["lines"]) for excerpt in scene["excerpts"]) == 3


def test_tangents_appear_with_their_steps_and_an_inputs_with_the_first():
    x = torch.tensor(2.0)
    with nt.GradientTape() as tape:
        y = x.exp().sin()
    for recorded in tape.values:
        recorded.tangent = torch.ones(())
    tape._recording.steps += [Step("tangent", op) for op in tape.ops]
    assert tape[y].tangent is not None
    assert [value["tangent"]["at"] for value in scene_of(tape)["values"].values()] == [3, 3, 4]


def test_a_request_gives_a_partial_sum_or_the_total():
    w = torch.linspace(0, 1, 50, requires_grad=True)
    with nt.GradientTape() as tape:
        (w.sin() + w.exp()).sum().backward()
    request = {"value": tape[w].index, "of": "gradient", "pass": 0}
    assert answer(tape._recording, "tensor", request)["numbers"] == w.grad.tolist()
    assert answer(tape._recording, "tensor", {**request, "arrived": 1})["numbers"] == w.exp().tolist()


def test_what_never_had_numbers_has_no_data_rather_than_none_kept():
    def program(x):
        (x * x).sum().backward()

    with nt.GradientTape() as mixed:
        program(torch.ones(5, device="meta", requires_grad=True))
        program(torch.ones(5, requires_grad=True))
    for tape in mixed, nt.trace(program, torch.ones(5, requires_grad=True)):
        glances = scene_of(tape)["glances"]
        assert {glance["missing"] for glance in glances if "missing" in glance} == {"no data"}
