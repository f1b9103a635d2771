"""The user's names, labels and tokens."""

# The tape finds values by the names of variables that nothing else uses.
# ruff: noqa: F841

import msgspec
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbtensor as nt
from nbtensor.recording.declarations import Declaration

from . import models

ABCD, WORDS = list("abcd"), ["the", "cat", "dog", "sat", "ran", "off"]
IDS = torch.tensor([[0, 1, 3, 5], [0, 2, 4, 5]])
SENTENCES = [["the", "cat", "sat", "off"], ["the", "dog", "ran", "off"]]


@pytest.fixture
def attention(read):
    table = nn.Embedding(6, 16)

    def program():
        ids = IDS.clone()
        x = table(ids)
        q = x.view(2, 4, 4, 4).transpose(1, 2)
        weights = (q @ q.mT).softmax(-1)
        rows = (weights @ q).transpose(1, 2).reshape(8, 16)
        again = rows.view(2, 4, 16)
        stacked = weights.flatten(0, 1)
        second, tail, mean, shuffled = x[1], x[:, 2:], x.mean(0), x[torch.tensor([1, 0])]

    return read(program)


def test_names_win_and_spread_both_ways(attention):
    attention.label("again", "sentence", "word", None)
    assert (attention["ids"], attention["tail"]) == ("sentence word", "sentence word feature")
    assert attention["weights"] == "sentence head word word"
    assert attention["rows"] == "sentence×word head×feature"
    attention.label("ids", "line", None)
    assert attention["x"] == "line word feature"


def test_query_and_key_can_be_named_apart(attention):
    attention.label("weights", None, None, "query", "key")
    assert (attention["weights"], attention["ids"]) == ("batch head query key", "batch token")


def test_labels_are_joined_by_a_merge_and_come_back_after_a_split(attention):
    attention.label("ids", batch=["p", "q"])
    attention.label("ids", token=ABCD)
    assert attention.labels("again") == {"batch": ["p", "q"], "token": ABCD}
    assert attention.labels("rows") == {"batch×token": [f"{a}, {b}" for a in "pq" for b in "abcd"]}


def test_each_example_has_its_own_tokens(attention):
    attention.label("ids", tokenizer=WORDS)
    for key in "ids", "x", "weights", "again":
        assert attention.labels(key) == {"token": SENTENCES}
    assert attention.labels("second") == {"token": SENTENCES[1]}
    assert attention.labels("tail") == {"token": [sentence[2:] for sentence in SENTENCES]}
    assert attention.labels("rows") == {"batch×token": SENTENCES[0] + SENTENCES[1]}
    assert attention.labels("mean") == attention.labels("shuffled") == {}
    keys = attention.axes.labels(attention.tape["stacked"])[2]
    assert [list(keys.at((at, 0, 0))) for at in (3, 4)] == SENTENCES


def test_declarations_survive_json_and_apply_to_a_loaded_tape(attention, read, tmp_path):
    attention.label("ids", "sentence", "word", sentence=["p", "q"], tokenizer=WORDS)
    attention.tape.save(tmp_path / "a.nbtape")
    loaded = read(nt.load(tmp_path / "a.nbtape"))
    loaded.declarations = msgspec.json.decode(
        msgspec.json.encode(attention.declarations), type=list[Declaration]
    )
    assert loaded.labels("again") == {"sentence": ["p", "q"], "word": SENTENCES}
    assert [loaded.declarations[0].fits(shape) for shape in [(2, 4), (3, 4), (2,)]] == [True, False, False]


def test_tokens_follow_a_what_if(attention, read):
    attention.label("ids", tokenizer=WORDS)
    changed = read(attention.tape.what_if({"ids": IDS.flip(0)}))
    changed.declarations = attention.declarations
    assert changed.labels("x") == {"token": SENTENCES[::-1]}


def test_tokens_with_the_batch_second(read):
    table, lstm, ids = nn.Embedding(6, 4), nn.LSTM(4, 4), IDS.T
    with nt.GradientTape() as tape:
        out, _ = lstm(table(ids))
    axes = read(tape)
    axes.label(ids, tokenizer=dict(enumerate(WORDS)))
    assert axes.labels(out) == {"token": SENTENCES}


@pytest.mark.parametrize("batch", [2, 1])
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_tokens_reach_every_activation_of_a_language_model(read, name, batch):
    class Tokenizer:
        def convert_ids_to_tokens(self, ids):
            return [WORDS[each] for each in ids]

    model, inputs = getattr(models, name)(models.EQUAL | {"batch": batch, "class": 6}, "eager")
    ids = inputs["input_ids"].copy_(IDS[:batch])
    axes = read(lambda: model(**inputs).loss.backward())
    axes.label(ids, tokenizer=Tokenizer())
    for value in axes.tape.values:
        if value.gradients and axes.axes.names(value)[:1] == ("batch",) and value.shape[0] == batch:
            for axis, labels in zip(axes.axes.names(value), axes.axes.labels(value), strict=True):
                expected = SENTENCES[:batch] if axis == "token" else None
                assert (labels and list(map(list, labels.rows))) == expected, value


def test_cross_attention_has_different_tokens_on_each_side(read):
    table = nn.Embedding(6, 4)

    def program():
        source, target = IDS.clone(), IDS.flip(1)
        memory = table(source)
        weights = (table(target) @ memory.mT).softmax(-1)
        mixed = weights @ memory

    axes = read(program)
    axes.label("source", tokenizer=WORDS)
    axes.label("target", tokenizer=WORDS)
    backwards = [sentence[::-1] for sentence in SENTENCES]
    assert axes.labels("weights") == {1: backwards, 2: SENTENCES}
    assert axes.labels("mixed") == {"token": backwards}


def test_tokens_stay_off_other_sentences(read):
    table = nn.Embedding(6, 6)

    def program():
        corpus, mask, targets = IDS.clone(), torch.randn(4, 6), IDS[:1].roll(1, 1)
        first, other, row = corpus[:1], corpus[1:], corpus[0]
        a, b = table(first) + mask, table(other) + mask
        whole = table(corpus)
        both, pair = torch.cat([a, b]), torch.stack([table(row), b[0]])
        padded = torch.zeros(2, 4)
        padded[0] = row
        F.cross_entropy(a.flatten(0, 1), targets.flatten())
        a.argmax(-1).eq(targets)

    axes = read(program)
    axes.label("first", tokenizer=WORDS)
    axes.label("row", tokenizer=WORDS)
    assert axes.labels("a") == {"token": SENTENCES[:1]}
    for key in "corpus", "whole", "b", "both", "pair", "padded", "targets":
        assert axes.labels(key) == {}, key


def test_shifted_slices_keep_their_own_labels(read):
    def program():
        x = torch.randn(4)
        later, earlier = x[1:], x[:-1]
        steps = later - earlier
        mixed = x + x[torch.randperm(4)]
        largest = x.sort().values + x

    axes = read(program)
    axes.label("x", "day", day=ABCD)
    assert (axes.labels("later"), axes.labels("earlier")) == ({"day": ABCD[1:]}, {"day": ABCD[:-1]})
    assert axes.labels("steps") == axes.labels("mixed") == axes.labels("largest") == {}
    assert axes["steps"] == "day"


def test_classes_reach_the_weight_and_other_steps_but_examples_do_not(read):
    net, x, y = nn.Linear(4, 4), torch.randn(4, 4), torch.arange(4)

    def program():
        logits = net(x)
        F.cross_entropy(logits, y).backward()
        grad = net.weight.grad * 1
        later = net(torch.randn(4, 4))

    axes = read(program)
    axes.label("logits", class_=dict(enumerate(ABCD)))
    axes.label(y, batch=torch.arange(4))
    assert axes.labels(net.weight) == axes.labels("grad") == {"class": ABCD}
    assert axes.labels(x) == {"batch": list("0123")}
    axes.label("logits", None, "animal")
    assert axes.labels("later") == {"animal": ABCD}


def test_a_tensor_that_is_filled_again_loses_its_labels(read):
    def program():
        x = torch.randn(4)
        first = x * 1
        x.copy_(torch.randn(4))
        second = x * 1

    axes = read(program)
    axes.label("first", "example", example=ABCD)
    assert (axes["second"], axes.labels("second")) == ("example", {})


def test_a_name_for_one_slice_does_not_reach_the_rest(read):
    def program():
        state = torch.randn(4, 4)
        place, speed = state[:, :2], state[:, 2:]

    axes = read(program)
    axes.label("place", "body", "coordinate")
    assert axes["state"] == axes["speed"] == "body ?"


@pytest.mark.parametrize(
    ("key", "names", "keywords", "error", "message"),
    [
        ("ids", ["a", "b", "c"], {}, ValueError, r"ids has 2 axes \(2 × 4\), but got 3 names"),
        ("ids", ["a", "word"], {"word": ["few"]}, ValueError, "word has 1 label, but .* ids has 4 positions"),
        ("ids", [], {"word": ABCD}, ValueError, "ids has no axis named 'word'.*'batch', 'token'"),
        ("ids", ["a", ""], {}, ValueError, "cannot be empty"),
        ("ids", [["a", "b"]], {}, TypeError, "string or None, not list"),
        ("ids", [], {"token": set(ABCD)}, TypeError, "in order, not set"),
        ("ids", [], {"token": 4}, TypeError, "in order, not int"),
        ("ids", [], {"token": {"a": 0}}, ValueError, "keys must be the positions"),
        ("ids", [], {"tokenizer": "gpt2"}, TypeError, "tokenizer must have .* not str"),
        ("ids", [], {"tokenizer": WORDS[:5]}, ValueError, "ids has the id 5"),
        ("x", [], {"tokenizer": WORDS}, ValueError, "needs token ids.* x is float32"),
    ],
)
def test_bad_input_is_named(attention, key, names, keywords, error, message):
    with pytest.raises(error, match=message):
        attention.label(key, *names, **keywords)
