"""Small Hugging Face models, with the sizes of their axes as arguments."""

import torch
import transformers as hf

#: No two kinds of axis have the same size, so a size tells which it is.
DISTINCT = {"batch": 3, "token": 7, "head": 10, "width": 16, "class": 13, "rows": 11, "columns": 17}
EQUAL = dict.fromkeys(DISTINCT, 4)


def _sentences(sizes):
    ids = torch.randint(1, sizes["class"], (sizes["batch"], sizes["token"]))
    mask = torch.ones_like(ids)
    mask[0, -1] = 0
    return {"input_ids": ids, "attention_mask": mask}


def _encoder(sizes, attention):
    hidden = sizes["head"] * sizes["width"]
    return {
        "hidden_size": hidden,
        "intermediate_size": 2 * hidden,
        "num_attention_heads": sizes["head"],
        "num_hidden_layers": 2,
        "attn_implementation": attention,
    }


def _classes(sizes):
    return {"labels": torch.randint(sizes["class"], (sizes["batch"],))}


def bert(sizes, attention):
    config = hf.BertConfig(vocab_size=97, num_labels=sizes["class"], **_encoder(sizes, attention))
    return hf.BertForSequenceClassification(config), _sentences(sizes) | _classes(sizes)


def llama(sizes, attention):
    config = hf.LlamaConfig(vocab_size=sizes["class"], num_key_value_heads=2, **_encoder(sizes, attention))
    inputs = _sentences(sizes)
    return hf.LlamaForCausalLM(config), inputs | {"labels": inputs["input_ids"]}


def gpt2(sizes, attention):
    config = hf.GPT2Config(
        vocab_size=sizes["class"],
        n_embd=sizes["head"] * sizes["width"],
        n_head=sizes["head"],
        n_layer=2,
        bos_token_id=0,
        eos_token_id=0,
        attn_implementation=attention,
    )
    inputs = _sentences(sizes)
    return hf.GPT2LMHeadModel(config), inputs | {"labels": inputs["input_ids"]}


def vit(sizes, attention):
    image = (2 * sizes["rows"], 2 * sizes["columns"])
    config = hf.ViTConfig(
        image_size=image,
        patch_size=2,
        num_channels=4,
        num_labels=sizes["class"],
        **_encoder(sizes, attention),
    )
    pixels = torch.randn(sizes["batch"], 4, *image)
    return hf.ViTForImageClassification(config), {"pixel_values": pixels} | _classes(sizes)


def resnet(sizes, _):
    config = hf.ResNetConfig(
        num_channels=4, embedding_size=4, hidden_sizes=[16, 32], depths=[1, 1], num_labels=sizes["class"]
    )
    pixels = torch.randn(sizes["batch"], 4, 8 * sizes["rows"], 8 * sizes["columns"])
    return hf.ResNetForImageClassification(config), {"pixel_values": pixels} | _classes(sizes)
