"""`release-317a446.nbtape` was saved by that release. Never write it again.

The program that it recorded is in it, as `example.py`.
"""

import io
import json
import zipfile
from pathlib import Path

import torch
from torch import nn

import nbtensor as nt

FILE = Path(__file__).with_name("release-317a446.nbtape")


def test_its_gradients_are_plain_torchs():
    old = nt.load(FILE)
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()) for _ in range(3)]
    model = nn.Sequential(*blocks, nn.Linear(8, 3))
    model.load_state_dict({name: old[f"model.{name}"].data for name in model.state_dict()})
    loss = nn.functional.cross_entropy(model(old["x"].data).softmax(1), old["labels"].data)
    loss.backward()
    torch.testing.assert_close(old["loss"].data, loss.detach())
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(old[f"model.{name}"].grad, parameter.grad)


def test_it_explains_every_step_and_names_its_fault():
    old = nt.load(FILE)
    assert all(term.closed_form for op in old.ops for term in old.explain(op).terms)
    (finding,) = old.diagnose()
    assert "softmax" in finding.message and (finding.source.file, finding.source.line) == ("example.py", 12)


def test_nothing_of_it_is_lost_in_loading():
    nt.load(FILE).save(again := io.BytesIO())
    with zipfile.ZipFile(FILE) as old, zipfile.ZipFile(again) as new:
        assert json.loads(new.read("manifest.json")) == json.loads(old.read("manifest.json"))
        assert new.read("tensors-0.safetensors") == old.read("tensors-0.safetensors")
