"""The print renderer draws what renderers.json says. extension/test/renderers.test.ts holds the viewer to it.

For each program below, that file has:

- `pictures`: for a set of open folds, each card and each link. A dashed arrow carries no gradient.
- `numbers`: each value's data, tangent and gradient, at each position where what its card shows changes.
  A gradient is `partial` while it is a sum so far, `stale` if it is from an earlier pass, and null if hidden.
- `scene`: the input of both renderers, without the fields that neither needs for this.

To renew the scenes after `build_scene` changes, run `python tests/export/test_renderers.py`. That leaves
`pictures` and `numbers` as they are: edit those yourself.
"""

import json
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

import nbtensor as nt
from nbtensor.export.formats import ExportJob
from nbtensor.export.moment import Moment
from nbtensor.export.picture import Picture

FILE = Path(__file__).with_name("renderers.json")
CASES = json.loads(FILE.read_text(encoding="utf-8"))
SCENE_FIELDS = {"runs", "opSites", "nodes", "folds", "edges", "values", "glances"}
SCENE_FIELDS |= {"id", "parent", "kind", "op", "title", "at", "sealed", "source", "target", "carries"}
SCENE_FIELDS |= {"name", "shape", "requiresGrad", "data", "tangent", "glance", "numbers", "gradients"}
SCENE_FIELDS |= {"pass", "first", "last", "total", "arrivals", "sum", "flows"}


def leaf(numbers):
    return torch.tensor(numbers, requires_grad=True)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([3.0, -2.0]))

    def forward(self, x):
        scaled = x * self.weight
        return scaled + x


def fork(w, x):
    a = w * x
    b = a + w
    y = b * w
    return [y]


def module(x, layer):
    y = layer(x)
    loss = y.sum()
    return [loss]


def much_used_leaf(w):
    a = w.neg()
    b = a * w
    c = b + w
    d = c / w
    e = d - w
    f = e * w
    g = f + w
    return [g]


def two_passes(w):
    a = w * 3
    b = a * a
    c = b * w
    return [c, b]


def first_pass_at_a_leaf(w):
    a = w * 3
    y = a * w
    return [w, y]


def tangent(x):
    a = x * x
    y = a + x
    return [y]


#: Each program's inputs. It returns the tensors to start a backward pass from, in order.
INPUTS = {
    fork: lambda: {"w": leaf(2.0), "x": torch.tensor(3.0)},
    module: lambda: {"x": leaf([1.0, 2.0]), "layer": Layer()},
    much_used_leaf: lambda: {"w": leaf(2.0)},
    two_passes: lambda: {"w": leaf(2.0)},
    first_pass_at_a_leaf: lambda: {"w": leaf(2.0)},
    tangent: lambda: {"x": leaf(3.0)},
}
SEED = 0.5
each_program = pytest.mark.parametrize("program", INPUTS, ids=lambda program: program.__name__)


def record(program):
    inputs = INPUTS[program]()
    if program is tangent:
        with nt.ForwardAccumulator(inputs["x"], torch.tensor(SEED)) as tape:
            roots = program(**inputs)
        tape.jvp(roots[0])
    else:
        with nt.GradientTape() as tape:
            for root in program(**inputs):
                root.backward(retain_graph=True)
    return tape._read()


def trimmed(item):
    """Only `SCENE_FIELDS`, and no flows: those label the links, and change no card."""
    if isinstance(item, dict):
        fields = [field for field in item if field in SCENE_FIELDS or field.isdigit()]
        return {field: [] if field == "flows" else trimmed(item[field]) for field in fields}
    return [trimmed(part) for part in item] if isinstance(item, list) else item


def scene_of(recording):
    return trimmed(ExportJob(recording).painter.picture.scene)


def picture_of(scene, titles):
    return Picture({**scene, "open": [fold["id"] for fold in scene["folds"] if fold["title"] in titles]})


def describe_picture(picture):
    users = {link.source: link.target for link in picture.links}

    def name(card):
        return card.item["title"] + (f" for {name(users[card])}" if card.is_copy else "")

    def describe_card(card):
        shown = picture.values(card)[0]["name"]
        return (
            f"{name(card)} at {card.at}"
            + (f", shows {shown}" if shown != card.item["title"] else "")
            + (f", in {picture.boxes[card.boxes[-1]]['title']}" if card.boxes else "")
            + (f", under {name(card.under)}" if card.under else "")
        )

    def describe_link(link):
        return f"{name(link.source)} {'→' if link.carries else '⇢'} {name(link.target)} at {link.at}"

    return sorted(map(describe_card, picture.cards)), sorted(map(describe_link, picture.links))


def describe_numbers(moments, value):
    changes = defaultdict(dict)
    for role in ("data", "tangent", "gradient"):
        before = None
        for moment in moments:
            reading = moment.reading(value, role)
            now = reading.preview and reading.preview["numbers"]
            now = {"partial": now} if reading.partial else {"stale": now} if reading.stale else now
            if now != before:
                changes[role][str(moment.position)] = before = now
    return changes


@each_program
def test_the_print_renderer_has_these_cards_links_and_numbers(program):
    case, recording = CASES[program.__name__], record(program)
    for expected in case["pictures"]:
        picture = picture_of(case["scene"], expected["open"])
        assert describe_picture(picture) == (sorted(expected["cards"]), sorted(expected["links"]))
        moments = [Moment(recording, picture, position) for position in range(len(recording.steps) + 1)]
        for value in (value for card in picture.cards for value in picture.values(card)):
            assert describe_numbers(moments, value) == case["numbers"][value["name"]], value["name"]


@each_program
def test_the_scene_is_what_a_tape_gives_today(program):
    assert CASES[program.__name__]["scene"] == scene_of(record(program)), "See this file's docstring."


class Results(TorchFunctionMode):
    """Lists each op's result."""

    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.tensors.append(function(*args, **(kwargs or {})))
        return self.tensors[-1]


def flat(tensor):
    return tensor.flatten().tolist()


def contributions(root, tensors):
    """For each node in the order that the engine runs them, what it sends to each name. And the totals."""
    wanted = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    names = {get_gradient_edge(tensor).node: name for name, tensor in wanted.items()}
    steps = []

    def log(node):
        targets = [names.get(target) for target, _ in node.next_functions]
        return node.register_hook(lambda grads, _: steps.append(list(zip(targets, grads, strict=True))))

    hooks = [log(tensor.grad_fn) for tensor in wanted.values() if tensor.grad_fn]
    totals = torch.autograd.grad(root, list(wanted.values()), retain_graph=True, allow_unused=True)
    for hook in hooks:
        hook.remove()
    return steps, dict(zip(wanted, totals, strict=True))


def gradients_in_plain_torch(roots, tensors, position):
    """Yields a name, a position, and what that tensor's gradient is from then on."""
    earlier = {}
    for root in roots:
        steps, totals = contributions(root, tensors)
        if not steps:  # a pass from a leaf takes no step, so there is no position to show it at
            continue
        for name, total in earlier.items():
            yield name, position + 1, {"stale": flat(total)} if totals[name] is None else None
        earlier = {name: total for name, total in totals.items() if total is not None}
        complete_at, sums = dict.fromkeys(earlier, position + 1), defaultdict(int)
        for sent in steps:
            position += 1
            for name, grad in sent:
                if name is not None:
                    complete_at[name], sums[name] = position, sums[name] + grad
                    yield name, position, {"partial": flat(sums[name])}
        yield from ((name, complete_at[name], flat(total)) for name, total in earlier.items())


@each_program
def test_the_numbers_are_plain_torchs(program):
    """`numbers` lists the leaves first, then each op's result in the order that the ops ran."""
    expected, inputs = CASES[program.__name__]["numbers"], INPUTS[program]()
    with forward_ad.dual_level():
        if program is tangent:
            inputs["x"] = forward_ad.make_dual(inputs["x"], torch.tensor(SEED))
        with Results() as results:
            roots = program(**inputs)
        leaves = [given.weight if isinstance(given, Layer) else given for given in inputs.values()]
        tensors = dict(zip(expected, [*leaves, *results.tensors], strict=True))
        ops, found = len(results.tensors), {}
        for (name, tensor), at in zip(tensors.items(), [0] * len(leaves) + [*range(1, ops + 1)], strict=True):
            found[name] = {"data": {str(at): flat(tensor)}}
            if program is tangent:  # the tangent steps follow the ops, and the first also shows the seed
                found[name]["tangent"] = {str(ops + max(at, 1)): flat(forward_ad.unpack_dual(tensor).tangent)}
    if program is not tangent:
        for name, position, gradient in gradients_in_plain_torch(roots, tensors, ops):
            found[name].setdefault("gradient", {})[str(position)] = gradient
    assert found == expected


def json_text(item, indent="", taken=0):
    """JSON in lines of at most 110 characters, with as many short items on each as fit."""
    text = json.dumps(item, ensure_ascii=False)
    if len(indent) + taken + len(text) < 110:
        return text
    inner, lines = indent + "  ", []
    keys = [f'"{key}": ' for key in item] if isinstance(item, dict) else [""] * len(item)
    for key, part in zip(keys, item.values() if isinstance(item, dict) else item, strict=True):
        piece = key + json_text(part, inner, len(key))
        if lines and "\n" not in lines[-1] + piece and len(f"{lines[-1]}, {piece}") < 110:
            lines[-1] += f", {piece}"
        else:
            lines.append(inner + piece)
    return f"{text[0]}\n" + ",\n".join(lines) + f"\n{indent}{text[-1]}"


if __name__ == "__main__":
    renewed = {p.__name__: {**CASES[p.__name__], "scene": scene_of(record(p))} for p in INPUTS}
    FILE.write_text(json_text(renewed) + "\n", encoding="utf-8")
