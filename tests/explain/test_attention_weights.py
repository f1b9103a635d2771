"""Attention weights against torch's own: with the identity for values, attention returns its weights."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbtensor as nt
from nbtensor.api.tape import recording_of
from nbtensor.axes import axes_of
from nbtensor.capture import functions
from nbtensor.explain.attention_weights import attention_ops, attention_weights

MASK = torch.tensor([[True, False, True, True, False], [False] * 5, [True] * 5])


def weights_of(tape, module=None):
    recording = recording_of(tape)
    groups = (group for group in recording.groups if group.name == module)
    where = next(groups) if module else attention_ops(recording)[0]
    return attention_weights(recording, where, axes_of(recording).roles).weights


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},
        {"scale": 2.0},
        {"attn_mask": MASK},
        {"attn_mask": MASK * 2.0},
        {"enable_gqa": True},
    ],
    ids=str,
)
def test_fused_attention(options, tmp_path):
    heads = 2 if "enable_gqa" in options else 4
    q, k, v = torch.randn(2, 4, 3, 8), torch.randn(2, heads, 5, 8), torch.eye(5).expand(2, heads, 5, 5)
    with nt.GradientTape() as tape, torch.no_grad():
        F.scaled_dot_product_attention(q, k, v, dropout_p=0.5, **options)
    tape.save(tmp_path / "a.nbtape")
    expected, state = F.scaled_dot_product_attention(q, k, v, **options), torch.get_rng_state()
    torch.testing.assert_close(weights_of(tape), expected)
    torch.testing.assert_close(weights_of(nt.load(tmp_path / "a.nbtape")), expected)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("leading", [(), (2,), (2, 4)])
@pytest.mark.parametrize("way", ["matmul", "einsum", "fused"])
def test_a_missing_batch_or_head_has_size_one(leading, way):
    q, k = torch.randn(*leading, 3, 8), torch.randn(*leading, 5, 8)
    with nt.GradientTape() as tape:
        if way == "matmul":
            F.dropout((q @ k.mT / 8**0.5).softmax(-1)) @ k
        elif way == "einsum":
            turned = (torch.einsum("...qd,...kd->...kq", q, k) / 8**0.5).softmax(-2)
            torch.einsum("...kq,...kd->...qd", turned, k)
        else:
            F.scaled_dot_product_attention(q, k, k)
    expected = F.scaled_dot_product_attention(q, k, torch.eye(5).expand(*leading, 5, 5))
    torch.testing.assert_close(weights_of(tape), expected.view(*(*leading, 1, 1)[:2], 3, 5))


@pytest.mark.parametrize("opened", [True, False])
@pytest.mark.parametrize("batch", [(), (1,), (4,)])
@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("options", [{}, {"kdim": 6, "vdim": 6, "add_bias_kv": True}])
def test_multi_head_attention(monkeypatch, request, opened, batch, need_weights, options):
    if not opened:  # as torch before 2.13 has it recorded
        monkeypatch.setattr(functions, "CAN_REDISPATCH", False)
        functions.describe.cache_clear()
        request.addfinalizer(functions.describe.cache_clear)
    layer = nn.MultiheadAttention(16, 4, dropout=0.5, batch_first=True, **options)
    x, memory = torch.randn(*batch, 3, 16), torch.randn(*batch, 5, layer.kdim)
    padding = ~MASK[0].expand(*batch, 5)
    with nt.GradientTape() as tape, torch.no_grad():
        layer(x, memory, memory, padding, need_weights)
    expected = layer.eval()(x, memory, memory, padding, average_attn_weights=False)[1]
    torch.testing.assert_close(weights_of(tape, "layer"), expected if batch else expected[None])


@pytest.mark.parametrize("kind", ["eager", "sdpa"])
def test_llama_gives_the_weights_that_it_reports(kind):
    import transformers as hf

    config = hf.LlamaConfig(
        vocab_size=9,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.5,
        attn_implementation=kind,
    )
    model, ids = hf.LlamaModel(config), torch.randint(9, (4, 4))
    with nt.GradientTape() as tape, torch.no_grad():
        model(ids)
    model.set_attn_implementation("eager")
    expected = model(ids, output_attentions=True).attentions[0]
    torch.testing.assert_close(weights_of(tape, "model.layers.0"), expected)


def test_errors_say_what_to_do():
    layer = nn.TransformerDecoderLayer(4, 2, 4)
    x = torch.randn(40, 200, 4)
    with nt.GradientTape(max_bytes=0) as tape:
        layer(x, x)
    with pytest.raises(
        ValueError, match=r"2 times\. Choose one of them: layer\.self_attn, layer\.multihead_attn"
    ):
        weights_of(tape, "layer")
    with pytest.raises(ValueError, match=r"layer\.norm1 computes no attention.* at layer\.self_attn"):
        weights_of(tape, "layer.norm1")
    with pytest.raises(ValueError, match=r"did not keep\. Record with a larger max_bytes"):
        weights_of(tape, "layer.self_attn")
