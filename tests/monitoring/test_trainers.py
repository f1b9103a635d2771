"""Hugging Face's and Lightning's loops, unchanged, under a monitor."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nbtensor as nt
from nbtensor.api.tape import recording_of

# The environments of other versions of torch lack these.
lightning, peft, transformers = map(pytest.importorskip, ["lightning", "peft", "transformers"])


@pytest.fixture(autouse=True)
def _no_accelerator(monkeypatch):
    """These libraries turn to the accelerator even on the CPU, and do not know the simulated one."""
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)


class Gradients(transformers.TrainerCallback):
    def __init__(self):
        self.by_step = {}

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.by_step[state.global_step] = [(parameter, parameter.grad.clone()) for parameter in trained]


class Weighted(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        logits = model(inputs["input_ids"]).logits
        losses = nn.functional.cross_entropy(logits[:, :-1].mT, inputs["input_ids"][:, 1:], reduction="none")
        return (losses.mean(1) * inputs["weight"]).mean()


def fine_tune(folder, watch, reentrant=False, resume=None, **options):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, use_cache=False
    )
    lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)
    # Four examples make a step, so example 50 is in step 12.
    data = [{"input_ids": torch.randint(32, (8,)), "weight": 500.0 if at == 50 else 1.0} for at in range(56)]
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": reentrant},
        train_sampling_strategy="sequential",
        max_grad_norm=1e9,
        remove_unused_columns=False,
        save_steps=10,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
        **options,
    )
    trainer = Weighted(model, arguments, train_dataset=data, callbacks=[gradients := Gradients()])
    with watch(model) as run:
        trainer.train(resume)
    return run, model.state_dict(), gradients.by_step


@pytest.mark.parametrize(("reentrant", "bf16"), [(False, False), (True, False), (False, True)])
def test_a_trainer_with_lora_checkpointing_and_accumulation_keeps_its_spike(reentrant, bf16, tmp_path):
    _, expected, _ = fine_tune(tmp_path, nullcontext, reentrant, bf16=bf16)
    run, found, gradients = fine_tune(
        tmp_path, lambda m: nt.monitor(m, record="alarms"), reentrant, bf16=bf16
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert run.history["step"].tolist() == list(gradients)
    assert [(alarm.step, alarm.kind) for alarm in run.alarms] == [(12, "spike")]
    tape = run.tapes[12]
    assert len(recording_of(tape).passes) == 2 and recording_of(tape).notes == []
    for parameter, grad in gradients[12]:
        totals = [gradient.total for gradient in tape[parameter].gradients.values()]
        torch.testing.assert_close(sum(totals), grad)


def test_a_trainer_that_resumes_keeps_its_own_numbers(tmp_path):
    fine_tune(tmp_path, nullcontext)
    resume = str(tmp_path / "checkpoint-10")
    run, _, gradients = fine_tune(tmp_path, lambda model: nt.monitor(model, record=[10, 13]), resume=resume)
    assert run.history["step"].tolist() == list(gradients) == [10, 11, 12, 13]
    assert list(run.tapes) == [10, 13]


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 1))
        self.gradients = {}

    def training_step(self, batch, _):
        x, y = batch
        loss = nn.functional.mse_loss(self.net(x), y)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, _):
        self.log("validation", nn.functional.mse_loss(self.net(batch[0]), batch[1]))

    def on_before_optimizer_step(self, optimizer):
        self.gradients[self.global_step] = self.net[0].weight.grad.clone()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning_with_accumulation_clipping_and_validation_keeps_its_spike(precision, tmp_path):
    def fit(watch):
        torch.manual_seed(0)
        model, x, y = Regression(), torch.randn(512, 4), torch.randn(512, 1)
        y[12 * 32 + 3] = 500
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=1,
            precision=precision,
            accumulate_grad_batches=2,
            gradient_clip_val=1.0,
            val_check_interval=8,
            default_root_dir=tmp_path,
            **quiet,
        )
        with watch(model) as run:
            trainer.fit(model, *(DataLoader(TensorDataset(x[:n], y[:n]), 16) for n in (512, 32)))
        return run, model

    (_, plain), (run, model) = fit(nullcontext), fit(lambda model: nt.monitor(model, record="alarms"))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert run.history["step"].tolist() == list(model.gradients)
    assert [(alarm.step, alarm.kind) for alarm in run.alarms] == [(12, "spike")]
    tape = run.tapes[12]
    totals = [gradient.total for gradient in tape[model.net[0].weight].gradients.values()]
    torch.testing.assert_close(sum(totals), model.gradients[12])
    assert len(totals) == 2 and recording_of(tape).notes == []
