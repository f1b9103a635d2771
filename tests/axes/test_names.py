"""Every size here is 4 where it can be, so that only the ops can tell the axes apart."""

# The tape finds values by the names of variables that nothing else uses.
# ruff: noqa: F841, RUF059

import cProfile
import pstats

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbtensor as nt
from nbtensor.axes import axes_of


def four(rank, **options):
    return torch.randn([4] * rank, **options)


def classes(*shape):
    return torch.randint(4, shape or (4,))


def test_an_mlp_with_its_gradients_and_its_optimisers_state(read):
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 4))
    x, y = four(2), classes()
    for options in {"foreach": False}, {"foreach": True}, {"fused": True}:
        optimizer = torch.optim.Adam(net.parameters(), **options)
        with nt.GradientTape() as tape:
            for _ in range(2):
                optimizer.zero_grad()
                F.cross_entropy(net(x), y).backward()
                optimizer.step()
            grad = net[3].weight.grad * 1
        axes = read(tape)
        assert (axes[x], axes[y], axes[net[0].weight]) == ("batch feature", "batch", "feature feature")
        assert axes[grad] == axes[optimizer.state[net[3].weight]["exp_avg_sq"]] == "class feature"
        states = [value for value in tape.values if value.name == tape[net[3].weight].name]
        assert [axes.axes.names(value) for value in states] == [("class", "feature")] * 3


def test_a_gradient_from_autograd_grad_has_its_inputs_axes(read):
    x, conv = four(4, requires_grad=True), nn.Conv2d(4, 4, 1)
    with nt.GradientTape() as tape:
        (slope,) = torch.autograd.grad(conv(x).sum(), x)
        saliency = slope.abs().amax(1)
    assert read(tape)["saliency"] == "batch height width"


def test_a_cnn(read):
    net = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 4))

    def program():
        images = four(4)
        flat = net[:3](images)
        again = flat.view(4, 4, 2, 2)
        logits = net[3](flat)
        F.nll_loss(logits.log_softmax(1), classes())

    axes = read(program)
    assert axes["images"] == axes["again"] == "batch channel height width"
    assert axes["flat"] == "batch channel×height×width"
    assert axes[net[0].weight] == "channel channel height width"
    assert axes[net[3].weight] == "class channel×height×width"


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("batch_first", [True, False])
def test_recurrent_layers(read, kind, batch_first):
    rnn, table, head = (
        kind(4, 4, 2, batch_first=batch_first, bidirectional=True),
        nn.Embedding(4, 4),
        nn.Linear(8, 4),
    )

    def program():
        x, ids = four(3), classes(4, 4)
        out, state = rnn(x)
        h = (state[0] if kind is nn.LSTM else state) * 1
        logits = head(rnn(table(ids))[0])
        F.cross_entropy(logits.flatten(0, 1), ids.flatten())

    axes = read(program)
    assert axes["x"] == axes["out"] == ("batch time feature" if batch_first else "time batch feature")
    assert axes["h"] == "layer batch feature"
    assert axes["logits"] == ("batch token class" if batch_first else "token batch class")


def test_a_packed_sequence(read):
    lstm, rnn = nn.LSTM(4, 4), nn.utils.rnn

    def program():
        x = four(3)
        packed, _ = lstm(rnn.pack_padded_sequence(x, [4, 3, 2, 1], batch_first=True))
        out = rnn.pad_packed_sequence(packed)[0] * 1

    axes = read(program)
    assert (axes["x"], axes["out"]) == ("batch time feature", "time batch feature")


@pytest.mark.parametrize("batch", [4, 1])
@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_transformer(read, multi_head, batch_first, batch):
    layer = nn.TransformerEncoderLayer(16, 4, 16, batch_first=batch_first)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def program():
        x = torch.randn((batch, 4, 16) if batch_first else (4, batch, 16))
        out = encoder(x, src_key_padding_mask=torch.zeros(batch, 4, dtype=torch.bool))
        mixed, weights = layer.self_attn(out, out, out, average_attn_weights=False)
        F.cross_entropy((out + mixed).mean(int(batch_first)), classes(batch))

    axes = read(program)
    assert axes["x"] == axes["out"] == ("batch token class" if batch_first else "token batch class")
    assert axes["weights"] == "batch head token token"
    assert axes.axes.conflicts == []


def test_attention_as_in_nanogpt(read):
    qkv, mask = nn.Linear(16, 48), torch.ones(1, 1, 8, 8).tril()

    def program():
        x = torch.randn(4, 4, 16)
        q, k, v = (part.view(4, 4, 4, 4).transpose(1, 2) for part in qkv(x).split(16, dim=2))
        scores = (q @ k.transpose(-2, -1) * 0.5).masked_fill(mask[:, :, :4, :4] == 0, -torch.inf)
        mixed = F.dropout(scores.softmax(-1)) @ v
        y = mixed.transpose(1, 2).contiguous().view(4, 4, 16)

    axes = read(program)
    assert (axes["x"], axes["y"]) == ("batch token feature", "batch token head×feature")
    assert (axes["scores"], axes["mixed"]) == ("batch head token token", "batch head token feature")


def test_attention_by_einsum_in_an_unusual_order(read):
    project = nn.Linear(16, 16)

    def program():
        x = project(torch.randn(4, 4, 16)).view(4, 4, 4, 4)
        weights = torch.einsum("ibhd,jbhd->ijbh", x, x).softmax(1)
        mixed = torch.einsum("ijbh,jbhd->ibhd", weights, x)

    axes = read(program)
    assert (axes["weights"], axes["mixed"]) == ("token token batch head", "token batch head feature")


def test_a_softmax_between_two_layers_is_no_attention(read):
    def program():
        a, b, x = four(2, requires_grad=True), four(2, requires_grad=True), four(2)
        gates = (x @ a).softmax(-1)
        gates @ b

    assert read(program)["gates"] == "? ?"


def test_equal_sizes_are_no_evidence(read):
    class Turn(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.permute(3, 2, 1, 0).clone())

    conv = nn.Conv2d(4, 4, 1)

    def program():
        maps = conv(four(4))
        turned = Turn.apply(maps)
        other = four(4) * 2
        inverse = torch.linalg.inv(maps)

    axes = read(program)
    assert axes["turned"] == axes["other"] == axes["inverse"] == "? ? ? ?"


def test_a_reshape_that_mixes_axes_up_names_none(read):
    conv = nn.Conv2d(4, 4, 1)

    def program():
        scrambled = conv(torch.randn(4, 4, 2, 3)).view(4, 4, 3, 2)

    assert read(program)["scrambled"] == "batch channel ? ?"


def test_a_shared_parameter_takes_no_name_from_one_use_to_another(read):
    conv, mix, norm = nn.Conv2d(4, 4, 1), nn.Linear(4, 4), nn.LayerNorm(4)

    def program():
        maps = conv(four(4))
        along_width = mix(norm(maps))
        along_height = mix(norm(maps.mT))
        plain = four(2)
        mix(norm(plain))

    axes = read(program)
    assert (axes["maps"], axes["plain"]) == ("batch channel height width", "batch feature")
    assert (axes[mix.weight], axes[norm.weight]) == ("feature ?", "?")
    assert axes.axes.conflicts == []


def test_an_axis_of_size_one_takes_names_but_gives_none(read):
    conv = nn.Conv2d(4, 4, 1)

    def program():
        maps = conv(four(4))
        scale = torch.randn(4, 1, 1)
        mean = (maps * scale).mean(2, keepdim=True)
        other = four(4)
        other - mean

    axes = read(program)
    assert (axes["scale"], axes["mean"]) == ("channel height width", "batch channel height width")
    assert axes["other"] == "batch channel ? width"


def test_a_slice_or_a_piece_does_not_name_its_neighbours(read):
    head, conv = nn.Linear(4, 8), nn.Conv2d(4, 4, 1)

    def program():
        out = head(four(2))
        logits, box = out[:, :4], out[:, 4:]
        F.cross_entropy(logits, classes())
        joined = torch.cat([conv(four(4)).mean((2, 3)), logits, box], 1)

    axes = read(program)
    assert (axes["logits"], axes["box"], axes["joined"]) == ("batch class", "batch feature", "batch ?")


def test_a_contrastive_loss_leaves_the_batch_its_name(read):
    net = nn.Linear(4, 4)

    def program():
        z = net(four(2))
        similarity = z @ z.T
        F.cross_entropy(similarity, torch.arange(4))

    assert read(program)["similarity"] == "batch batch"


@pytest.mark.parametrize("drop", [lambda x: x.flatten(0, 1), lambda x: x[0]])
def test_the_tokens_of_a_batch_of_one_are_no_batch(read, drop):
    table, ids = nn.Embedding(4, 4), classes(1, 4)
    assert read(lambda: F.cross_entropy(drop(table(ids)), classes()))[ids] == "batch token"


def unrolled(steps):
    cell, head = nn.GRUCell(4, 4), nn.Linear(4, 4)
    with nt.GradientTape() as tape:
        x, h, states = torch.randn(steps, 4, 4), torch.zeros(4, 4), []
        for step in x:
            states.append(h := cell(step, h))
            so_far = torch.cat([states[0], h])
        out = head(torch.stack(states))
    return tape


def test_a_loop_does_not_call_its_steps_a_batch(read):
    axes = read(unrolled(4))
    assert axes["x"] == axes["out"] == "? batch feature"


def test_the_work_grows_in_proportion_to_the_ops_and_is_done_once(read):
    def calls(axes):
        with cProfile.Profile() as profile:
            axes_of(axes.recording)
        return pstats.Stats(profile).total_calls

    short, long = read(unrolled(50)), read(unrolled(400))
    assert calls(long) < 9 * calls(short)
    assert calls(long) < 20


def test_a_tape_that_grows_is_analysed_again(read):
    net = nn.Linear(4, 4)
    with nt.GradientTape() as tape:
        logits = net(four(2))
        axes = read(tape)
        assert axes[logits] == "batch feature"
        F.cross_entropy(logits, classes())
    assert axes[logits] == "batch class"


@pytest.mark.parametrize("need_weights", [True, False])
def test_a_forgotten_batch_first_is_a_conflict(read, multi_head, need_weights):
    attention, head = nn.MultiheadAttention(16, 4), nn.Linear(16, 4)

    def program():
        x = torch.randn(4, 4, 16)
        F.cross_entropy(head(attention(x, x, x, need_weights=need_weights)[0].mean(1)), classes())

    axes = read(program)
    (conflict,) = axes.axes.conflicts
    assert axes["x"] == "? ? feature"
    assert conflict.op is conflict.claims["batch"] is axes.tape.ops[-1]
    assert conflict.claims["token"].module == "attention"


def test_a_conflict_is_at_the_op_where_the_names_meet(read):
    conv = nn.Conv2d(4, 4, 1)

    def program():
        maps = conv(four(4))
        total = maps + maps.mT
        total.relu()

    axes = read(program)
    assert axes["maps"] == "batch channel ? ?"
    assert [(each.op.name, list(each.claims)) for each in axes.axes.conflicts] == [
        ("add", ["height", "width"])
    ]


@pytest.mark.parametrize("batch", [4, 1])
def test_a_loss_over_each_sequence_in_turn_is_no_conflict(read, batch):
    lstm = nn.LSTM(4, 4, batch_first=True)

    def program():
        out = lstm(torch.randn(batch, 4, 4))[0]
        for example in out:
            F.cross_entropy(example, classes())

    assert read(program)["out"] == "batch time class"
