"""`tape.attention`, `tape.to_pandas`, and the names of axes in the chain rule."""

import copy
import dataclasses
import sys

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbtensor as nt


class Mixer(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused, self.out = fused, nn.Linear(8, 8)

    def forward(self, x):
        q = x.unflatten(-1, (2, 4)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, q, q) if self.fused else (q @ q.mT / 2).softmax(-1) @ q
        return self.out(mixed.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("fused", [False, True])
def test_attention_is_found_by_module_path_or_value_under_no_grad(fused):
    net, ids = nn.Sequential(nn.Embedding(5, 8), Mixer(fused)), torch.tensor([[0, 1, 3], [0, 2, 4]])
    with torch.no_grad(), nt.GradientTape() as tape:
        y = net(ids)
    assert tape.attention(net).queries is None
    tape.label("ids", tokenizer=["the", "cat", "dog", "sat", "ran"])
    q = net[0](ids).view(2, 3, 2, 4).transpose(1, 2)
    for key in net, net[1], "net.1", "y", y, tape.attention(net).op.outputs[0]:
        found = tape.attention(key)
        assert torch.allclose(found.weights, (q @ q.mT / 2).softmax(-1), atol=1e-6)
        assert found.queries == found.keys == [["the", "cat", "sat"], ["the", "dog", "ran"]]
    for key, message in (net[0], "computes no attention"), ("ids", "No op made ids"):
        with pytest.raises(ValueError, match=message):
            tape.attention(key)
    with pytest.raises(KeyError, match="nope"):
        tape.attention("nope")


def test_multi_head_attention_has_each_examples_tokens():
    layer, embed = nn.MultiheadAttention(8, 2, batch_first=True), nn.Embedding(5, 8)
    ids = torch.tensor([[0, 1, 3], [0, 2, 4]])
    with nt.GradientTape() as tape:
        x = embed(ids)
        layer(x, x, x, need_weights=False)
    tape.label("ids", tokenizer=list("abcde"))
    found = tape.attention(layer)
    assert torch.allclose(found.weights, layer(x, x, x, average_attn_weights=False)[1])
    assert found.queries == found.keys == [list("abd"), list("ace")]


@pytest.fixture
def layer():
    net, x = nn.Linear(3, 2), torch.randn(5, 3)
    with nt.GradientTape() as tape:
        y = net(x)
        y.square().sum().backward()
    return tape, net, y


def test_the_table_has_a_row_for_each_value_with_torchs_norms(layer):
    tape, net, y = layer
    table = tape.to_pandas()
    assert list(table["name"]) == [value.name for value in tape.values]
    rows = table.set_index("name")
    assert list(rows.loc["y", ["op", "module", "shape", "axes"]]) == [
        "linear",
        "net",
        (5, 2),
        ("batch", "feature"),
    ]
    assert rows.loc["y", "norm"] == pytest.approx(y.norm().item())
    assert rows.loc["net.bias", "grad_norm"] == pytest.approx(net.bias.grad.norm().item())
    assert pd.isna(rows.loc["x", "grad_norm"]) and not rows.loc["x", "has_grad"]


def test_without_pandas_the_table_says_what_to_install(layer, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        layer[0].to_pandas()


def test_pandas_takes_the_tapes_own_lists(layer):
    tape = layer[0]
    for items in tape.values, tape.ops:
        assert list(pd.DataFrame(items)["name"]) == [item.name for item in items]
    for items in tape.steps, tape["y"].contributions:
        assert len(pd.DataFrame(items)) == len(items)
    renamed = dataclasses.replace(tape["y"], name="z")
    assert renamed.op is copy.copy(tape["y"]).op is tape["y"].op and renamed.gradients


def test_the_chain_rule_calls_axes_by_their_names(layer):
    tape = layer[0]
    assert "summed over batch" in tape.explain(tape["y"].op).terms[-1].text
    tape.label("x", "flower", None)
    term = tape.explain(tape["y"].op).terms[-1]
    assert "summed over flower" in term.text and r"\sum_{\text{flower}}" in term.latex
    with nt.GradientTape() as tape:
        maps = nn.Conv2d(1, 2, 3)(torch.ones(2, 1, 5, 5))
        maps.sum().backward()
    assert "over batch, height and width" in tape.explain(tape["maps"].op).terms[-1].text
