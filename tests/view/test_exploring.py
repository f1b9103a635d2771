import itertools

import pytest
import torch
from torch import nn

import nbtensor as nt
from nbtensor.view.requests import answer
from nbtensor.view.scene import build_scene
from nbtensor.view.timeline import packed


@pytest.fixture
def deep():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(30)))
    with nt.GradientTape() as tape:
        größe = model(torch.ones(2, 4)).sum()
        größe.backward()
    return tape


def search(tape, text):
    return answer(tape._recording, "search", {"text": text})


@pytest.mark.parametrize(
    ("text", "title", "op"),
    [("MODEL.27", "model.27", 55), (" 21.0.bias ", "model.21.0.bias", 43), ("GRO\u0308SSE", "größe", 61)],
)
def test_search_finds_modules_parameters_and_variables_however_they_are_typed(deep, text, title, op):
    best = search(deep, text)["hits"][0]
    assert (best["title"], best["op"]) == (title, op)


def test_search_counts_what_it_leaves_out(deep):
    found = search(deep, "tanh")
    assert len(found["hits"]) + found["more"] == 60  # each is a module and an op
    assert search(deep, "conv") == {"hits": [], "more": 0}


def test_a_fold_is_measured_by_its_largest_gradient_total_time_and_distinct_saved_bytes():
    w = torch.linspace(1, 2, 10, requires_grad=True)
    with nt.GradientTape() as tape:
        h = w * 1e-30
        y = h.exp()
        (y * y * 1e-30).sum().backward()

    def measure(by, spans, values=()):
        return answer(tape._recording, "measure", {"by": by, "spans": spans, "values": values})["figures"]

    tiny = tape[h].grad.double().norm().item()
    assert measure("gradient", [[0, 0], [0, 4]], [tape[w].index]) == [pytest.approx(tiny, abs=0), 10**0.5, 0]
    assert measure("saved", [[1, 1], [1, 2], [4, 4]]) == [y.nbytes, y.nbytes, 0]
    assert measure("time", [[1, 2]]) == [tape.ops[1].seconds + tape.ops[2].seconds]


def test_a_transfer_is_marked_on_its_op_and_on_the_fold_around_it():
    def offload(x):
        return x.to("meta") * torch.tensor(2.0)

    x = torch.ones(3)
    with nt.GradientTape() as tape:
        offload(x).sum()
    scene = build_scene(tape._recording)
    moved = {
        item.get("label", item["title"]): item.get("transfer") for item in scene["nodes"] + scene["folds"]
    }
    assert {name: way for name, way in moved.items() if way} == {"to": "cpu → meta", "offload": "cpu → meta"}
    assert scene["devices"] == ["cpu", "meta"]


def test_packed_sites_are_short_and_spell_out_the_same():
    sites = [*itertools.islice(itertools.cycle([0, 1, 1, 2]), 50_001), 7, 0, 1, 1, 8, 8, 8, 8, 8]
    copies = packed({"runs": [], "opSites": sites})["packed"]["opSites"]
    unpacked = []
    for back, count, site in copies:
        for _ in range(count):
            unpacked.append(unpacked[-back])
        unpacked.append(site)
    assert unpacked == sites
    assert len(copies) < 15
