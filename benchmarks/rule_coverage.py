"""How many backward steps of common Hugging Face models get a closed form.

    python benchmarks/rule_coverage.py [MODEL ...]

Needs `transformers`, and downloads the models. A step counts only if a rule accounts for every
argument that received a gradient. Fails if any model falls below the target.
"""

import sys
from collections import Counter

import torch
import transformers

import nbtensor as nt
from nbtensor.explain.explain import explain

TARGET = 0.95
MODELS = {
    "distilbert/distilgpt2": transformers.AutoModelForCausalLM,
    "google-bert/bert-base-uncased": transformers.AutoModelForMaskedLM,
    "google-t5/t5-small": transformers.AutoModelForSeq2SeqLM,
    "microsoft/resnet-50": transformers.AutoModelForImageClassification,
    "google/vit-base-patch16-224": transformers.AutoModelForImageClassification,
}


def batch(model: transformers.PreTrainedModel) -> dict[str, torch.Tensor]:
    """Two random examples. The second text is padded, so that masks and ignored labels take part."""
    if model.main_input_name == "pixel_values":
        size = getattr(model.config, "image_size", 64)
        return {"pixel_values": torch.randn(2, 3, size, size), "labels": torch.tensor([3, 7])}
    tokens = torch.randint(1000, 2000, (2, 12))
    mask = torch.arange(12) < torch.tensor([[12], [8]])
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}


def measure(model: transformers.PreTrainedModel) -> tuple[int, Counter[str]]:
    """The number of backward steps, and the reasons of those without a closed form."""
    inputs = batch(model)
    with nt.GradientTape(max_bytes=8 * 2**30) as tape:
        model(**inputs).loss.backward()
    model.zero_grad()
    steps = [step for step in tape.steps if step.phase == "backward"]
    misses: Counter[str] = Counter()
    for step in steps:
        explanation = explain(step.op, step.pass_index)
        if not explanation.closed_form:
            reason = next((term.reason for term in explanation.terms if term.reason), explanation.note)
            misses[f"{step.op.name}: {reason}"] += 1
    return len(steps), misses


def main(names: list[str]) -> bool:
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    shares = []
    for name in names:
        model = MODELS[name].from_pretrained(name)
        for mode in ("train", "eval"):
            steps, misses = measure(model.train(mode == "train"))
            closed = steps - misses.total()
            shares.append(closed / steps)
            print(f"{name:32} {mode:5} {closed:4} of {steps:4} steps  {shares[-1]:6.1%}")
            for reason, count in misses.most_common():
                print(f"    {count} × {reason}")
    print(f"Lowest share of closed forms: {min(shares):.1%} (target {TARGET:.0%})")
    return min(shares) >= TARGET


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or list(MODELS)))
