import base64
import gzip
import io
import itertools
import json
import random
import time
import zipfile

import nbformat
import pytest
import torch
from nbconvert import HTMLExporter
from torch import nn

import nbtensor as nt
from nbtensor.view.explanations import Explainer
from nbtensor.view.saved.bundle import MIME, Budget, bundle
from nbtensor.view.scene import build_scene

TYPES = {MIME, "application/vnd.jupyter.widget-view+json", "image/svg+xml", "text/html", "text/plain"}


def recorded(model, *shape):
    torch.manual_seed(0)
    x = torch.randn(shape, requires_grad=True)
    with nt.GradientTape() as tape:
        model(x).square().mean().backward()
    return tape


def network():
    return recorded(nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)), 32, 64)


def outputs(shown):
    found = shown._repr_mimebundle_()
    return found[0] if isinstance(found, tuple) else found


def notebook(shown):
    cell = nbformat.v4.new_code_cell(outputs=[nbformat.v4.new_output("display_data", outputs(shown))])
    return nbformat.v4.new_notebook(cells=[cell])


def entries(payload, kind):
    lines = map(json.loads, gzip.decompress(base64.b64decode(payload["gzip"])).splitlines())
    return [(request, answer) for found, request, answer in lines if found == kind]


def test_every_way_of_displaying_a_tape_saves_it():
    tape = recorded(torch.sin, 2)
    tape.save(file := io.BytesIO())
    with nt.live(lambda: torch.ones(1).sin()) as session:
        session.step()
        for shown in tape, tape.show(), nt.load(file), session, nt.trace(torch.sin, torch.ones(2)):
            assert set(outputs(shown)) == TYPES
    assert outputs(tape.show(step=1, precision=5))[MIME]["options"].items() >= {("step", 1), ("precision", 5)}


def test_a_tiny_tape_is_saved_whole_with_torchs_numbers():
    x = torch.linspace(-2, 2, 50, requires_grad=True)
    with nt.GradientTape() as tape:
        (x * x.sin()).sum().backward()
    payload = outputs(tape)[MIME]
    assert payload["leftOut"] == ""
    assert len(entries(payload, "account")) == len(tape.steps)
    of_x = [pair for pair in entries(payload, "tensor") if pair[0]["value"] == tape["x"].index]
    found = {(request["of"], request.get("arrived")): answer["numbers"] for request, answer in of_x}
    for key, expected in {("data", None): x, ("gradient", 1): x.sin(), ("gradient", None): x.grad}.items():
        assert [f"{number:.3g}" for number in found[key]] == [f"{number:.3g}" for number in expected.tolist()]


def test_a_small_network_adds_under_100_kB_and_says_what_is_missing():
    saved = notebook(network())
    assert len(nbformat.writes(saved).encode()) < 100_000
    data = saved.cells[0].outputs[0].data
    assert "tensors' numbers" in data[MIME]["leftOut"] and "Left out" in data["text/html"]
    assert "<image" in data["image/svg+xml"]


def test_every_tensor_of_a_small_network_has_its_statistics_and_each_weight_its_gradient():
    tape = network()
    payload = outputs(tape)[MIME]
    whole = {(asked["value"], asked["of"]): found for asked, found in entries(payload, "tensor")}
    summaries = {(asked["value"], asked["of"]): found for asked, found in entries(payload, "statistics")}
    assert summaries and not summaries.keys() & whole.keys()
    summaries |= {key: found["statistics"] for key, found in whole.items()}
    for value in (value for value in tape.values if value.data.numel() > 36):
        for of, tensor in ("data", value.data), ("gradient", value.grad):
            assert summaries[value.index, of]["finite"]["max"] == pytest.approx(
                tensor.max().item(), rel=0.006
            )
        assert value.kind != "parameter" or (value.index, "gradient") in whole


def test_a_large_scene_and_its_outputs_stay_under_1_MB_together():
    kinds = random.Random(0).choices([nn.Tanh, nn.GELU, nn.SiLU, nn.ELU, nn.Mish, nn.Softsign], k=250)
    widget = recorded(nn.Sequential(*(kind() for kind in kinds)), 40, 40).show(depth=9)
    assert len(json.dumps(widget._scene)) > 200_000
    assert len(nbformat.writes(notebook(widget)).encode()) + len(json.dumps(widget.get_state())) < 1_000_000


@pytest.mark.parametrize("budget", [Budget(15_000, 10**6), Budget(10**6, 0)])
def test_a_bundle_keeps_to_its_size_and_its_work(budget):
    recording, explainer = network()._read(), Explainer()
    payload = bundle(recording, build_scene(recording), {}, explainer, budget)
    assert len(payload["gzip"]) <= budget.size
    assert len(entries(payload, "account")) < len(recording.steps)
    assert "the chain rule of some steps" in payload["leftOut"]


def test_what_is_saved_does_not_depend_on_how_slow_the_machine_is(monkeypatch):
    def saved():
        payload = outputs(recorded(nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0), 16, 8, 32))[MIME]
        kinds = "account", "tensor", "scene"
        return payload["leftOut"], [[request for request, _ in entries(payload, kind)] for kind in kinds]

    left_out, requests = saved()
    assert left_out and all(requests)
    seconds = itertools.count()
    for clock in "monotonic", "perf_counter", "process_time", "thread_time", "time":
        monkeypatch.setattr(time, clock, lambda: float(next(seconds)))
    assert saved() == (left_out, requests)


def test_a_long_tapes_findings_are_saved_though_its_scene_has_none():
    x = torch.zeros(2, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x.sqrt()
        for _ in range(1001):
            y = y + 1
        y.sum().backward()
    ((_, report),) = entries(outputs(tape)[MIME], "findings")
    assert [finding["kind"] for finding in report["found"]] == ["nan-backward"]


def test_a_vast_tensor_is_left_out_unread():
    with nt.GradientTape() as tape:
        torch.ones(1).expand(10**6, 10**6)
    assert "tensors' numbers" in outputs(tape)[MIME]["leftOut"]


def test_nbconvert_shows_the_picture():
    saved = notebook(recorded(torch.sin, 2))
    svg = saved.cells[0].outputs[0].data["image/svg+xml"]
    html, _ = HTMLExporter(template_name="basic").from_notebook_node(saved)
    assert f'src="data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"' in html


def test_a_tape_file_has_its_bundle_before_its_tensors():
    recorded(torch.sin, 2).save(file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        assert archive.namelist()[1] == "viewer.json"
        assert len(entries(json.loads(archive.read("viewer.json")), "account")) == 6
