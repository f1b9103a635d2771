"""Pictures that follow a tensor's axes, against plain torch."""

import base64
import gzip
import io
import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import nbtensor as nt
from nbtensor.axes import analysis
from nbtensor.view.detail import detail
from nbtensor.view.explanations import Explainer
from nbtensor.view.preview import ZERO, preview
from nbtensor.view.requests import answer
from nbtensor.view.saved.bundle import for_file
from nbtensor.view.scene import build_scene

WORDS = ["the", "cat", "dog", "sat", "ran"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def ask(tape, key, of="data", **request):
    request = {"value": tape[key].index, "of": of, "pass": 0, **request}
    return json.loads(json.dumps(answer(tape._read(), "tensor", request), allow_nan=False))


def card(tape, key):
    scene = build_scene(tape._read(), depth=9)
    value = scene["values"][str(tape[key].index)]
    return value, scene["glances"][value["data"]]


def pixels(file):
    return torch.tensor(np.array(Image.open(io.BytesIO(base64.b64decode(file)))))


def levels(cells):
    return torch.tensor(list(base64.b64decode(cells))) / ZERO - 1


def convolved(channels=3):
    """Channel 0 of `maps` is dead, and channel 1 is zero for the first example only."""
    images, conv = torch.rand(2, channels, 12, 12), nn.Conv2d(channels, 8, 3)
    images[1] *= 0.1
    with torch.no_grad():
        conv.bias[:] = torch.tensor([-99, 1, 2, 2, 2, 2, 2, 2])
        conv.weight[1] = -4 / conv.weight[1].numel()
    images.requires_grad_()
    with nt.GradientTape() as tape:
        maps = conv(images).relu()
        maps.square().sum().backward()
    return tape, images, maps.detach()


def attended():
    ids, embed = torch.tensor([[0, 1, 3], [0, 2, 4]]), nn.Embedding(5, 16)
    with nt.GradientTape() as tape:
        x = embed(ids)
        x.retain_grad()
        q = x.view(2, 3, 4, 4).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, q, q)
        mixed.square().sum().backward()
    tape.label("ids", tokenizer=WORDS)
    return tape, x, (q @ q.mT / 2).softmax(-1).detach()


@pytest.mark.parametrize("channels", [1, 3])
def test_an_image_has_its_own_pixels_and_lies_under_its_gradient(channels):
    tape, images, _ = convolved(channels)
    expected = (images.detach().double() * 255).round().byte().expand(-1, 3, -1, -1).movedim(1, -1)
    assert torch.equal(pixels(card(tape, "images")[1]["image"]), expected[0])
    over = ask(tape, "images", "gradient", layout=[1, "colour", "rows", "columns"])
    assert over["image"]["isUnder"] and torch.equal(pixels(over["image"]["files"][0]), expected[1])
    assert list(map(abs, over["numbers"])) == images.grad[1].abs().amax(0).flatten().tolist()


def test_an_image_is_found_wherever_its_channels_are():
    photo = torch.rand(2, 9, 9, 3)
    with nt.GradientTape() as tape:
        nn.Conv2d(3, 3, 3)(photo.permute(0, 3, 1, 2))
    assert ask(tape, "photo")["layout"] == [0, "rows", "columns", "colour"]
    assert ask(tape, tape.ops[-1].outputs[0])["layout"] == [0, "tiles", "rows", "columns"]


def test_feature_maps_are_tiles_and_only_a_channel_that_is_always_zero_is_dead():
    tape, _, maps = convolved()
    assert not maps[0, 1].any() and maps[1, 1].any()
    found = ask(tape, "maps")
    assert found["numbers"] == maps[0].flatten().tolist()
    assert found["tiles"] == {"first": 0, "count": 8, "dead": [0], "allDead": 1}
    value, thumbnail = card(tape, "maps")
    assert value["axes"] == ["batch", "channel", "height", "width"]
    assert thumbnail["part"] == "[0]" and thumbnail["dead"] == [[0, 0, 10, 10]]
    assert levels(thumbnail["cells"]).max() == 1


def test_a_thumbnail_is_of_every_matrix_and_one_outlier_does_not_blank_it():
    tensor = torch.zeros(4, 10, 10)
    tensor[3], tensor[1, 0, 0] = 1, -1e6
    thumbnail = preview(tensor)
    assert "part" not in thumbnail and levels(thumbnail["cells"]).tolist() == [-1] + [1] * 99


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (["columns", 2, "rows", 1], lambda x: x[:, 2, :, 1].T),
        ([1, "rows", "tiles", "columns"], lambda x: x[1].transpose(0, 1)),
        (["norm", "rows", "norm", "columns"], lambda x: torch.linalg.vector_norm(x, dim=(0, 2))),
        ([0, "mean", "rows", "columns"], lambda x: x[0].mean(0)),
        (["greatest", "greatest", 3, "columns"], lambda x: x[:, :, 3].amax((0, 1))),
        (["norm"] * 4, lambda x: x.norm()),
    ],
)
@pytest.mark.parametrize("expanded", [False, True])
def test_any_axis_can_be_sliced_tiled_or_reduced(layout, expected, expanded):
    x = torch.randn(1 if expanded else 2, 3, 4, 5).expand(2, -1, -1, -1)
    assert detail(x, layout=layout)["numbers"] == pytest.approx(expected(x.double()).flatten().tolist())


@pytest.mark.parametrize(
    ("layout", "message"),
    [(["rows"], "one entry"), (["rows", "rows"], "one place"), (["colour", 0], "1 or 3"), ([0, "x"], "'x'")],
)
def test_a_bad_layout_is_refused(layout, message):
    with pytest.raises(ValueError, match=message):
        detail(torch.ones(4, 4), layout=layout)


def test_slices_share_a_scale_that_ignores_outliers_and_have_their_own_statistics_and_bars():
    x = torch.randn(3, 20, 20) * torch.tensor([1, 2, 3])[:, None, None]
    x[1, 7, 9] = -1e6
    first, last = (detail(x, layout=[at, "rows", "columns"]) for at in (0, 2))
    assert first["limit"] == last["limit"] < 10 and first["largest"] == [1, 7, 9]
    assert last["slice"]["finite"]["max"] == x[2].max() and last["statistics"]["finite"]["min"] == -1e6
    rows = x[2].norm(dim=1)
    assert torch.allclose(levels(last["bars"][1]["cells"]), rows / rows.max(), atol=1 / ZERO)
    x = x.clone()
    x[2, 0, 3] = math.nan
    assert detail(x)["largest"] == [2, 0, 3]


def test_a_gradient_over_tokens_is_each_examples_own_text():
    tape, x, _ = attended()
    found = ask(tape, "x", "gradient", layout=[1, "rows", "columns"])
    assert found["text"]["tokens"] == found["labels"][1] == ["the", "dog", "ran"]
    assert found["text"]["numbers"] == pytest.approx(x.grad[1].norm(dim=1).tolist())
    assert card(tape, "ids")[0]["text"] == "the cat sat"
    assert ask(tape, "x", layout=["mean", "rows", "columns"])["labels"][1] is None


def test_fused_attention_has_its_weights_with_tokens_on_both_sides():
    tape, _, weights = attended()
    (listed,) = build_scene(tape._read())["attention"]
    found = ask(tape, tape.values[listed["value"]], "attention", layout=[1, 2, "rows", "columns"])
    assert found["numbers"] == pytest.approx(weights[1, 2].flatten().tolist(), rel=1e-4)
    assert found["labels"][2] == found["labels"][3] == ["the", "dog", "ran"]
    assert found["axes"] == ["batch", "head", "query", "key"]


def test_the_likeliest_classes_are_listed_by_label():
    with nt.GradientTape() as tape:
        logits = nn.Linear(4, 200)(torch.randn(3, 4))
        F.cross_entropy(logits, torch.tensor([0, 1, 2]))
    tape.label("logits", class_=[f"c{at}" for at in range(200)])
    top = logits[0].topk(8)
    expected = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    assert ask(tape, "logits")["ranked"] == [[at, f"c{at}", number] for at, number in expected]


def test_a_large_picture_of_the_chain_rule_has_its_numbers_on_request():
    x = torch.randn(20, 20, requires_grad=True)
    with nt.GradientTape() as tape:
        x.sin().sum().backward()
    request = {"phase": "backward", "op": 0, "pass": 0, "numbers": True}
    passed_on = answer(tape._read(), "account", request)["parts"][0]["picture"][-1]
    assert passed_on["glance"]["numbers"] == pytest.approx(x.grad.flatten().tolist(), rel=6e-3)


def test_a_saved_copy_has_heads_slices_and_reductions():
    tape, _, weights = attended()
    saved = for_file(tape._read(), Explainer())
    lines = map(json.loads, gzip.decompress(base64.b64decode(saved["gzip"])).splitlines())
    found = {str(request["layout"]): got for _, request, got in lines if request.get("of") == "attention"}
    assert saved["leftOut"] == ""
    for layout, expected in ([1, 3], weights[1, 3]), ([0, "mean"], weights[0].mean(0)):
        numbers = found[str([*layout, "rows", "columns"])]["numbers"]
        assert numbers == pytest.approx(expected.flatten().tolist(), rel=6e-3)


@pytest.mark.parametrize(("shape", "ops", "analyses"), [((8,), 5, 0), ((8, 8), 1600, 0), ((8, 8), 5, 1)])
def test_a_scene_names_no_axes_of_a_tape_of_vectors_or_a_very_long_one(monkeypatch, shape, ops, analyses):
    calls, gather = [], analysis.gather
    monkeypatch.setattr(analysis, "gather", lambda recording: calls.append(1) or gather(recording))
    x, b = torch.ones(shape), torch.ones(8, requires_grad=True)
    with nt.GradientTape() as tape:
        for _ in range(ops):
            x = x + b
        x.sum().backward()
    build_scene(tape._read())
    assert len(calls) == analyses
