"""More faults from public bug reports, and healthy programs that look like faults."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD, Adam, AdamW

from . import Model, fault, healthy, mlp
from .leaks import attend, language_model, score, score_tokens
from .steps import called_real, classified, gan, trained, with_norm

CAUSAL = torch.ones(9, 9).tril().bool()


@fault("stale-grad")
def scaled_loop_without_zero_grad():  # IDEA-Research/DN-DETR 19
    (model, optimizer), scaler = trained(), torch.amp.GradScaler("cpu")
    for _ in range(2):
        scaler.scale(classified(model)).backward()  # culprit
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()


@fault("lost-grad")
def cleared_as_the_last_micro_batch_begins():  # huggingface/accelerate 1299
    model, optimizer = trained()
    for turn in range(3):
        if turn == 2:
            optimizer.zero_grad()  # culprit
        loss = classified(model)
        loss.backward()
        print(loss.item())
    optimizer.step()


@fault("clip")
def clipped_after_each_micro_batch():  # huggingface/transformers 1563, facebookresearch/lingua 59
    model, optimizer = trained()
    for _ in range(3):
        classified(model).backward()
        clip_grad_norm_(model.parameters(), 0.1)  # culprit
    optimizer.step()


@fault("clip")
def clipped_in_the_training_step():  # simchowitzlabpublic/nano-world-model 22
    model, optimizer = trained()
    for _ in range(2):
        loss = classified(model)
        clip_grad_norm_(model.parameters(), 0.1)  # culprit
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@fault("clip")
def critic_clipped_in_the_policys_step():  # google-deepmind/open_spiel 827
    (policy, for_policy), (critic, for_critic), state = trained(), trained(4, 1), torch.randn(6, 4)
    F.mse_loss(critic(state), torch.randn(6, 1)).backward()
    clip_grad_norm_(critic.parameters(), 0.1)
    for_critic.step()
    (policy(state).log_softmax(1)[:, :1] * critic(state).detach()).mean().backward()
    clip_grad_norm_(critic.parameters(), 0.1)  # culprit
    for_policy.step()


@fault("not-stepped")
def last_group_never_appended():  # zjunlp/HVPNeT 5
    model = Model(lambda self, x: self.fc(self.body(x)), body=mlp(4, 8, 8), fc=nn.Linear(8, 3))
    optimizer = AdamW([{"params": model.body.parameters()}])
    classified(model).backward()
    optimizer.step()  # culprit


@fault("not-stepped")
def projector_of_a_loss_module():  # CIntellifusion/GeometryForcing 13
    (model, optimizer), x = trained(4, 8, 4), torch.randn(6, 4)
    alignment = Model(lambda self, h, wanted: F.mse_loss(self.project(h), wanted), project=mlp(4, 5))
    h = model(x)
    (F.mse_loss(h, x) + 0.5 * alignment(h, torch.randn(6, 5))).backward()
    optimizer.step()  # culprit


@fault("not-stepped")
def positions_in_no_group():  # DocF/multispectral-object-detection 77
    model = Model(lambda self, x: self.body(x + self.pos), body=mlp(4, 3), pos=nn.Parameter(torch.zeros(4)))
    optimizer = SGD([part.weight for part in model.modules() if hasattr(part, "weight")], 0.1)
    optimizer.add_param_group({"params": model.body[0].bias})
    classified(model).backward()
    optimizer.step()  # culprit


@fault("cut")
def adversarial_term_made_a_number():  # guopengf/FL-MRCM 10
    maker, judge, optimizer, _ = gan()
    fake = maker(torch.randn(6, 3))
    fooled = called_real(judge(fake)).detach()  # culprit
    (F.l1_loss(fake, torch.randn(6, 4)) + fooled).backward()
    optimizer.step()


@fault("target-leak")
def block_summaries_sent_back():  # karpathy/nanochat 844
    table, head, text = language_model()
    h = table(text[:, :-1])
    h = h + h.unflatten(1, (3, 3)).mean(2).repeat_interleave(3, 1)  # culprit
    score_tokens(head(attend(h)), text[:, 1:])


@fault("target-leak")
def spectral_filter():  # karpathy/nanochat 844
    table, head, text = language_model()
    response = torch.randn(5, 1, dtype=torch.cfloat)
    h = torch.fft.irfft(torch.fft.rfft(table(text[:, :-1]), dim=1) * response, 9, dim=1)  # culprit
    score_tokens(head(h), text[:, 1:])


@fault("target-leak")
def mask_erased_by_a_window():  # huggingface/transformers 31673
    table, head, text = language_model()
    h, mask = table(text[:, :-1]), torch.full((9, 9), -1e9).triu(1)
    h = F.scaled_dot_product_attention(h, h, h, mask * torch.ones(9, 9).tril(-4))  # culprit
    score_tokens(head(h), text[:, 1:])


@fault("target-leak")
def weights_normalised_over_all_times():  # xiaopengguo/ATKT 1
    table, head, text = language_model()
    h = table(text[:, :-1])
    weights = nn.Linear(8, 1, bias=False)(h).softmax(1)  # culprit
    score_tokens(head((weights * h).cumsum(1)), text[:, 1:])


@fault("padding")
def padded_labels_of_a_translation():  # Shivanandroy/T5-Finetuning-PyTorch 3, FlagAI-Open/FlagAI 522
    text = torch.randint(1, 13, (3, 10)).masked_fill(torch.arange(10) >= torch.tensor([[10], [6], [4]]), 0)
    h = nn.Embedding(13, 8)(text[:, :-1])
    h, _ = nn.MultiheadAttention(8, 2, batch_first=True)(h, h, h, text[:, :-1] == 0, attn_mask=~CAUSAL)
    F.cross_entropy(nn.Linear(8, 13)(h).flatten(0, 1), text[:, 1:].flatten()).backward()  # culprit


@healthy
def two_passes_for_a_flat_minimum():
    (model, optimizer), x, y = trained(), torch.randn(6, 4), torch.arange(6) % 3
    F.cross_entropy(model(x), y).backward()
    nudges = [0.05 * parameter.grad for parameter in model.parameters()]
    for parameter, nudge in zip(model.parameters(), nudges, strict=True):
        parameter.data.add_(nudge)
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    for parameter, nudge in zip(model.parameters(), nudges, strict=True):
        parameter.data.sub_(nudge)
    optimizer.step()


@healthy
def student_of_a_teacher_that_is_not_frozen():
    (student, optimizer), teacher, x = trained(), mlp(4, 16, 3), torch.randn(6, 4)
    F.kl_div(student(x).log_softmax(1), teacher(x).softmax(1), reduction="batchmean").backward()
    optimizer.step()


@healthy
def critic_stepped_more_often_than_the_generator():
    maker, judge, for_maker, for_judge = gan()
    for turn in range(3):
        for_judge.zero_grad()
        (judge(maker(torch.randn(6, 3))).mean() - judge(torch.randn(6, 4)).mean()).backward()
        for_judge.step()
        for_maker.zero_grad()
        if turn == 1:
            (-judge(maker(torch.randn(6, 3))).mean()).backward()
            for_maker.step()


@healthy
def conditional_generator_with_a_classifier():
    maker, judge = mlp(3, 4), mlp(4, 8, 4)
    optimizer = Adam(maker.parameters())
    scores = judge(maker(torch.randn(6, 3)))
    (called_real(scores[:, 0]) + F.cross_entropy(scores[:, 1:], torch.arange(6) % 3)).backward()
    optimizer.step()


@healthy
def conditional_discriminator_step_without_detach():
    maker, judge, sketch = mlp(3, 4), mlp(7, 8, 1), torch.randn(6, 3)
    optimizer = Adam(judge.parameters())
    pairs = [torch.cat([sketch, photo], 1) for photo in (torch.randn(6, 4), maker(sketch))]
    labels = torch.arange(12)[:, None].lt(6).float()
    F.binary_cross_entropy_with_logits(torch.cat([judge(pair) for pair in pairs]), labels).backward()
    optimizer.step()


@healthy
def perceptual_loss_as_a_module():
    (model, optimizer), photo = trained(4, 4), torch.randn(6, 4)
    alike = Model(lambda self, a, b: F.l1_loss(*[self.net(x) for x in (a, b)]), net=mlp(4, 8, 6))
    restored = model(photo)
    (F.mse_loss(restored, photo) + alike(restored, photo)).backward()
    optimizer.step()


@healthy
def two_optimizers_for_one_loss():
    model = mlp(4, 8, 3)
    optimizers = SGD(model[0].parameters(), 0.1), Adam(model[2].parameters())
    for _ in range(2):
        classified(model).backward()
        for optimizer, part in zip(optimizers, (model[0], model[2]), strict=True):
            clip_grad_norm_(part.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()


@healthy
def best_model_validated_between_steps():
    model = with_norm()
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(2):
        classified(model.train()).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            print(classified(copy.deepcopy(model).eval()).item())


@healthy
def mixup_with_batch_norm():
    x, y, order = torch.randn(6, 4), torch.arange(6) % 3, torch.randperm(6)
    logits = with_norm()(0.7 * x + 0.3 * x[order])
    (0.7 * F.cross_entropy(logits, y) + 0.3 * F.cross_entropy(logits, y[order])).backward()


@healthy
def frames_folded_into_the_batch():
    frames = nn.Conv2d(4, 4, 3)(torch.randn(4, 4, 4, 5, 5).view(16, 4, 5, 5)).mean((2, 3))
    score(nn.Linear(4, 4)(nn.GRU(4, 4, batch_first=True)(frames.view(4, 4, 4))[0][:, -1]))


@healthy
def set_of_points_as_one_sequence():
    layer = nn.TransformerEncoderLayer(8, 2, 16)
    score(nn.Linear(8, 3)(layer(torch.randn(6, 1, 8)).squeeze(1)))


@healthy
def warm_up_by_hand_in_bfloat16():
    model = mlp(4, 8, 3).bfloat16()
    optimizer = Adam(model.parameters(), 0.01)
    for turn in range(2):
        optimizer.param_groups[0]["lr"] = 0.01 * turn / 1000
        optimizer.zero_grad()
        model(torch.randn(6, 4).bfloat16()).square().mean().backward()
        optimizer.step()
