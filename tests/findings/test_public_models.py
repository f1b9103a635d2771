"""One real training step of each of these Hugging Face architectures, at a tiny size, gets no finding."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
DECODER = {**SIZES, "vocab_size": 40, "num_key_value_heads": 1, "pad_token_id": 0}
SEQ2SEQ = {"vocab_size": 40, "d_model": 16, "decoder_start_token_id": 1}
BART = {f"{side}_{k}": n for side in ("encoder", "decoder") for k, n in (("layers", 1), ("ffn_dim", 24))}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 3}


def tokens():
    return torch.randint(3, 40, (4, 12))


def next_token():
    mask = torch.arange(12) < torch.tensor([[12], [9], [12], [7]])
    ids = tokens() * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def masked_tokens():
    ids, hidden = tokens(), torch.rand(4, 12) < 0.3
    return {"input_ids": ids.masked_fill(hidden, 2), "labels": ids.masked_fill(~hidden, -100)}


def sentences():
    return {"input_ids": tokens(), "labels": torch.arange(4) % 2}


def translation():
    return {"input_ids": tokens(), "labels": tokens()}


def images():
    return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.arange(4) % 3}


def captions():
    return {"input_ids": tokens(), "pixel_values": torch.randn(4, 3, 32, 32), "return_loss": True}


MODELS = {
    "GPT2LMHeadModel": ({"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 40}, next_token),
    "LlamaForCausalLM": (DECODER, next_token),
    "Qwen2ForCausalLM": (DECODER, next_token),
    "MixtralForCausalLM": ({**DECODER, "num_local_experts": 4}, next_token),
    "GPTNeoXForCausalLM": ({**SIZES, "vocab_size": 40}, next_token),
    "BertForMaskedLM": ({**SIZES, "vocab_size": 40}, masked_tokens),
    "RobertaForSequenceClassification": ({**SIZES, "vocab_size": 40}, sentences),
    "T5ForConditionalGeneration": ({**SEQ2SEQ, "d_kv": 8, "d_ff": 24, "num_layers": 1}, translation),
    "BartForConditionalGeneration": ({**SEQ2SEQ, **BART}, translation),
    "ViTForImageClassification": ({**SIZES, "image_size": 32, "patch_size": 16, "num_labels": 3}, images),
    "ResNetForImageClassification": ({**STAGES, "embedding_size": 8}, images),
    "ConvNextForImageClassification": ({**STAGES, "num_stages": 2}, images),
    "CLIPModel": (
        {
            "text_config": {**SIZES, "vocab_size": 40},
            "vision_config": {**SIZES, "image_size": 32, "patch_size": 16},
        },
        captions,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_training_step_gets_no_finding_and_leaves_nothing_unchecked(name, record):
    torch.manual_seed(0)
    (settings, make_batch), kind = MODELS[name], getattr(transformers, name)
    model, batch = kind(kind.config_class(**settings)).train(), make_batch()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

    def step():
        optimizer.zero_grad()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    tape = record(step)
    findings = tape.diagnose()
    assert (findings, findings.unchecked) == ([], [])
    assert len(tape.parameters()) == len(list(model.parameters()))
