"""Predictions that see other examples or their own targets, and those that are meant to."""

import torch
import torch.nn.functional as F
from torch import nn

from . import fault, healthy, mlp


def score(logits):
    F.cross_entropy(logits, torch.arange(len(logits)) % logits.shape[1]).backward()


def score_tokens(logits, targets):
    F.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()


def encoder(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, **options)


def language_model():
    return nn.Embedding(13, 8), nn.Linear(8, 13), torch.randint(13, (3, 10))


def attend(h, is_causal=True):
    return F.scaled_dot_product_attention(h, h, h, is_causal=is_causal)


@fault("batch-leak")
def lstm_without_batch_first():
    lstm, head = nn.LSTM(4, 8), nn.Linear(8, 3)
    states, _ = lstm(torch.randn(6, 5, 4))  # culprit
    score(head(states[:, -1]))


@fault("batch-leak")
def first_token_without_batch_first():
    table, layer, head = nn.Embedding(13, 8), encoder(), nn.Linear(8, 3)
    score(head(layer(table(torch.randint(13, (4, 8))))[:, 0]))  # culprit


@fault("batch-leak")
def view_in_place_of_a_transpose():
    lstm, head = nn.GRU(4, 8), nn.Linear(8, 3)
    by_time = torch.randn(6, 5, 4).view(5, 6, 4)  # culprit
    score(head(lstm(by_time)[0][-1]))


@fault("batch-leak")
def both_directions_joined_by_view():
    lstm, head = nn.GRU(4, 8, batch_first=True, bidirectional=True), nn.Linear(16, 3)
    _, last = lstm(torch.randn(6, 5, 4))
    score(head(last.view(6, -1)))  # culprit


@fault("batch-leak")
def log_softmax_over_the_batch():
    log_odds = F.log_softmax(mlp(4, 8, 3)(torch.randn(6, 4)), dim=0)  # culprit
    F.nll_loss(log_odds, torch.arange(6) % 3).backward()


@fault("batch-leak")
def pooling_weights_over_the_batch():
    weigh, head, h = nn.Linear(4, 1, bias=False), nn.Linear(4, 3), torch.randn(6, 5, 4)
    weights = weigh(h).softmax(0)  # culprit
    score(head((weights * h).sum(1)))


@healthy
def time_first_throughout():
    score(nn.Linear(8, 3)(encoder()(torch.randn(6, 5, 8).transpose(0, 1)).mean(0)))


@healthy
def loss_on_the_first_sequence():
    score(nn.Linear(8, 3)(encoder(batch_first=True)(torch.randn(6, 5, 8)))[0])


@healthy
def as_many_classes_and_tokens_as_examples():
    weigh, head, h = nn.Linear(4, 1, bias=False), nn.Linear(4, 4), torch.randn(4, 4, 4)
    F.nll_loss(head((weigh(h).softmax(1) * h).sum(1)).log_softmax(1), torch.arange(4)).backward()


@healthy
def contrast_in_both_directions():
    similar = mlp(4, 5)(torch.randn(6, 4)) @ mlp(3, 5)(torch.randn(6, 3)).T
    rows, columns = similar.log_softmax(1), similar.log_softmax(0)
    (F.nll_loss(rows, torch.arange(6)) + F.nll_loss(columns, torch.arange(6))).backward()


@healthy
def graph_attention():
    h = mlp(4, 5)(torch.randn(6, 4))
    score(mlp(5, 3)((h @ h.T).softmax(0) @ h))


@healthy
def experts_that_choose_their_examples():
    x, experts = torch.randn(6, 4), [mlp(4, 3), mlp(4, 3)]
    gates, rows = nn.Linear(4, 2, bias=False)(x).softmax(0).topk(6, dim=0)
    out = torch.zeros(6, 3)
    for at, expert in enumerate(experts):
        out = out.index_add(0, rows[:, at], gates[:, at, None] * expert(x[rows[:, at]]))
    score(out)


@healthy
def viewed_and_viewed_back():
    score(nn.Linear(4, 3)(mlp(4, 4)(torch.randn(6, 5, 4).view(5, 6, 4)).view(6, 5, 4).mean(1)))


@fault("target-leak")
def labels_not_shifted():
    table, head, text = language_model()
    F.cross_entropy(head(attend(table(text))).transpose(1, 2), text).backward()  # culprit


@fault("target-leak")
def encoder_layer_without_its_mask():
    table, head, text = language_model()
    h = encoder(batch_first=True)(table(text))  # culprit
    score_tokens(head(h)[:, :-1], text[:, 1:])


@fault("target-leak")
def masked_copy_dropped():
    table, head, text = language_model()
    h = table(text[:, :-1])
    scores = h @ h.mT / 8
    scores.masked_fill(torch.ones(9, 9).triu(1).bool(), -torch.inf)
    mixed = scores.softmax(-1) @ h  # culprit
    score_tokens(head(mixed), text[:, 1:])


@fault("target-leak")
def language_model_that_reads_both_ways():
    table, head, text = language_model()
    h, _ = nn.LSTM(8, 4, bidirectional=True)(table(text.T[:-1]))  # culprit
    score_tokens(head(h), text.T[1:])


@fault("target-leak")
def forecast_padded_on_both_sides():
    series = torch.randn(3, 1, 12)
    forecast = nn.Conv1d(1, 1, 3, padding=1)(series[..., :-1])  # culprit
    F.mse_loss(forecast, series[..., 1:]).backward()


@healthy
def causal_language_model():
    table, head, text = language_model()
    score_tokens(head(attend(table(text[:, :-1]))), text[:, 1:])


@healthy
def masked_language_model():
    table, head, text = language_model()
    hidden = torch.rand(3, 10) < 0.5
    score_tokens(head(attend(table(text.masked_fill(hidden, 0)), False)), text.masked_fill(~hidden, -100))


@healthy
def autoencoder_of_tokens():
    table, head, text = language_model()
    score_tokens(head(attend(table(text), False)), text)


@healthy
def sentence_autoencoder_with_teacher_forcing():
    table, head, text = language_model()
    _, code = nn.GRU(8, 8, batch_first=True)(table(text))
    score_tokens(head(nn.GRU(8, 8, batch_first=True)(table(text[:, :-1]), code)[0]), text[:, 1:])


@healthy
def prefix_that_sees_itself():
    table, head, text = language_model()
    h, allowed = table(text[:, :-1]), torch.ones(9, 9).tril().bool() | (torch.arange(9) < 5)
    targets = text[:, 1:].masked_fill(torch.arange(9) < 4, -100)
    score_tokens(head(F.scaled_dot_product_attention(h, h, h, allowed)), targets)


@fault("target-leak")
def one_hot_characters_not_shifted():
    text = torch.randint(13, (3, 10))
    h, _ = nn.GRU(13, 13, batch_first=True)(F.one_hot(text, 13).float())
    F.cross_entropy(h.flatten(0, 1), text.flatten()).backward()  # culprit


@fault("target-leak")
def mask_one_place_too_wide():
    table, text = torch.randn(13, 8, requires_grad=True), torch.randint(13, (10,))
    h = table[text[:-1]]
    mixed = (h @ h.T / 8).masked_fill(torch.ones(9, 9).triu(2).bool(), -torch.inf).softmax(1) @ h  # culprit
    F.cross_entropy(mixed @ table.T, text[1:]).backward()


@fault("batch-leak")
def heads_split_off_the_front():
    h = nn.Linear(4, 8)(torch.randn(3, 5, 4)).view(2, 3, 5, 4)  # culprit
    score(nn.Linear(8, 3)(attend(h, False).permute(1, 2, 0, 3).flatten(2).mean(1)))


@healthy
def causal_model_with_time_first():
    table, head, text = language_model()
    mask = nn.Transformer.generate_square_subsequent_mask(9)
    score_tokens(head(encoder()(table(text.T[:-1]), mask)), text.T[1:])


@healthy
def causal_convolution():
    series = torch.randn(3, 1, 12)
    forecast = nn.Conv1d(1, 1, 3, padding=2)(series[..., :-1])[..., :-2]
    F.mse_loss(forecast, series[..., 1:]).backward()


@healthy
def forecast_of_an_overlapping_window():
    series = torch.randn(8, 7)
    F.mse_loss(mlp(6, 8, 1)(series[:, :-1]), series[:, -1:]).backward()


@fault("batch-leak")
def regression_by_attention_without_batch_first():
    x = torch.randn(6, 5, 8)
    h, _ = nn.MultiheadAttention(8, 2)(x, x, x)  # culprit
    F.mse_loss(nn.Linear(8, 1)(h.mean(1)), torch.randn(6, 1)).backward()


@fault("batch-leak")
def loss_written_by_hand_without_batch_first():
    h, _ = nn.GRU(4, 8)(torch.randn(6, 5, 4))  # culprit
    (nn.Linear(8, 1)(h[:, -1]) - torch.randn(6, 1)).square().mean().backward()


@healthy
def regression_at_every_time_with_time_first():
    h, _ = nn.GRU(4, 8)(torch.randn(5, 6, 4))
    F.mse_loss(nn.Linear(8, 1)(h).squeeze(2), torch.randn(5, 6)).backward()


@healthy
def regression_of_each_sequence_in_turn():
    out = nn.Linear(8, 1)(nn.GRU(4, 8)(torch.randn(5, 6, 4))[0])
    sum(F.mse_loss(out[:, at], torch.randn(5, 1)) for at in range(6)).backward()
