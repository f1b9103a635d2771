"""Calls to differentiate: those of torch's operator database, and our own where it has none."""

import math
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

from nbtensor.explain.rules import RULES

#: An alias or in-place form shares its rule with the main form, so a few samples show that it binds.
SAMPLES, SAMPLES_PER_VARIANT = 120, 4


def _call(function, sample, copy=False):
    arguments = (sample.input, *sample.args)
    leaves = [x for x in tree_leaves((arguments, sample.kwargs)) if torch.is_tensor(x) and x.requires_grad]

    def run():
        first = tree_map(lambda x: x.clone() if copy and torch.is_tensor(x) else x, sample.input)
        return function(first, *sample.args, **sample.kwargs)

    return run, leaves


def _database_calls(info, dtype):
    samples = list(islice(info.sample_inputs("cpu", dtype, requires_grad=True), SAMPLES))
    yield from (_call(info, sample) for sample in samples)
    few = [sample for sample in samples if torch.is_tensor(sample.input)][
        :: max(1, len(samples) // SAMPLES_PER_VARIANT)
    ]
    for variant in filter(None, [info.method_variant, *(alias.op for alias in info.aliases)]):
        yield from (_call(variant, sample) for sample in few)
    if info.inplace_variant and info.supports_inplace_autograd:
        yield from (_call(info.inplace_variant, s, copy=True) for s in few if not s.broadcasts_input)


def _has_rule(info):
    name = info.name.removeprefix("nn.functional.").replace(".", "_")
    return name in RULES or name == "logsigmoid" or name.startswith("__")


DATABASE = {
    f"{info.full_name}-{str(dtype).removeprefix('torch.')}": partial(_database_calls, info, dtype)
    for info in op_db
    for dtype in (torch.float64, torch.complex128)
    if _has_rule(info) and info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
}

MASK = torch.tensor([[True, False, True, True], [False, False, True, False], [True, True, False, False]])
PADDING = torch.tensor([[False, False, False, False], [True, False, False, True]])
LABELS = torch.tensor([3, 0, 1])
#: Every point at which one of the rules has a kink, and some at which none has.
KINKS = [-3.0, -1.0, -0.5, 0.0, 0.0, 0.5, 1.0, 3.0, 6.0, 6.0, 7.0, 30.0]


def _assigned(x, index, value):
    x = x * 1
    x[index] = value
    return x


def _updated(x, update):
    x = x * 1
    update(x)
    return x


def _attend(x, weights, memory=None, dropout=0.0, **options):
    attention = torch.nn.MultiheadAttention(4, 2, dropout)
    parameters = dict(zip(attention.state_dict(), weights, strict=True))
    arguments = (x, x, x) if memory is None else (x, memory, memory * 2)
    return torch.func.functional_call(attention, parameters, arguments, options)


def _statistics(x):
    return x.new_full(x.shape[1:2], 0.3), x.new_full(x.shape[1:2], 1.7)


M, V = (3, 4), (4,)
HEADS = ((12, 4), (12,), (4, 4), V)
#: A function, then the shape of each argument or a list of its elements. These run on complex numbers too.
ANY = {
    "same-value-twice": (
        lambda x: (x * x, x / x, x - x, x**x, x @ x, torch.cat([x, x]), x.view_as(x)),
        (3, 3),
    ),
    "twice-in-a-composite": (lambda x: (F.linear(x, x), x.addmm(x, x), torch.einsum("ij,kj", x, x)), (3, 3)),
    "numbers-first": (lambda x: (1 - x, 2 / x, 2**x, 1j * x), M),
    "keywords": (
        lambda x, w: (torch.mul(input=x, other=w), x.sum(axis=0, keepdims=True), x.matmul(other=w)),
        M,
        V,
    ),
    "more-keywords": (lambda x: (x.permute(dims=(1, 0)), x.chunk(chunks=2, dim=1), x.pow(exponent=3)), M),
    "cat-aliases": (lambda x: (torch.concat([x, x * 2]), torch.concatenate([x * 2, x], axis=1)), M),
    "layouts": (lambda x: (x.T.contiguous(), (x * 1j).conj().imag.resolve_neg()), M),
    "where-method": (lambda x, w: x.where(MASK, w), M, V),
    "setitem": (lambda x, w: _assigned(x, slice(1, None), w), M, V),
    "setitem-mask": (lambda x, w: (_assigned(x, MASK, w), _assigned(x, MASK, 0)), M, ()),
    "setitem-repeated": (lambda x, w: _assigned(x, torch.tensor([0, 2, 0]), w), M, M),
    "setitem-leading-ones": (lambda x, w: _assigned(x, 0, w), M, (1, 1, 4)),
    "copy": (lambda x, w: _updated(x, lambda x: x.copy_(w)), M, V),
    "fill": (lambda x, w: (_updated(x, lambda x: x.fill_(w)), _updated(x, torch.Tensor.zero_)), M, ()),
    "view-write": (lambda x, w: _updated(x, lambda x: x[1].mul_(w)), M, V),
    "view-of-view-write": (lambda x: _updated(x, lambda x: x.T[1:3].T.sin_()), M),
    "view-increment": (lambda x, w: _updated(x, lambda x: x.__setitem__(0, x[0].add_(w))), M, V),
    "view-setitem": (lambda x, w: _updated(x, lambda x: x.view(-1).__setitem__(slice(2, 6), w)), M, V),
    "copies": (lambda x: (x.type(torch.complex64), (x * 1j).conj().resolve_conj(), x.adjoint()), M),
    "dropout-of-reals": (lambda x: F.dropout(x.real.relu(), 0.3), (6, 7)),
    "einsum": (
        lambda x, w: (torch.einsum("...ii,...j->...j", x, w), torch.einsum("bij,k", [x, w])),
        (2, 3, 3),
        V,
    ),
    "pad": (lambda x: [F.pad(x, (2, -1), mode) for mode in ("constant", "replicate")], M),
    "convolution-same": (
        lambda x, w: F.conv2d(x, w, padding="same", dilation=(1, 3)),
        (2, 3, 5, 6),
        (4, 3, 2, 2),
    ),
}
REAL = {
    "kinks": (
        lambda x: [
            f(x)
            for f in (torch.abs, F.relu, F.relu6, F.hardtanh, F.leaky_relu, F.elu, F.selu, F.celu, F.softplus)
        ],
        KINKS,
    ),
    "more-kinks": (
        lambda x: [f(x) for f in (F.hardshrink, F.softshrink, F.hardswish, F.hardsigmoid, torch.sign)],
        KINKS,
    ),
    "bounds": (lambda x: (x.clamp(-1, 1), x.clamp(min=0), x.clamp_max(3), F.threshold(x, 1, 9)), KINKS),
    "tensor-bounds": (
        torch.clamp,
        [0.0, 1.0, 2.0, 0.0, 1.0],
        [0.0, 0.0, 3.0, 1.0, 1.0],
        [1.0, 1.0, 1.0, 1.0, 1.0],
    ),
    "ties": (lambda x, w: (x.maximum(w), x.min(w), x.max(), x.amin(), x.max(0)), [1.0, 2.0, 2.0, 1.0], [2.0]),
    "pool-ties": (lambda x: F.max_pool1d(x[None], 3, 1), [1.0, 1.0, 1.0, 0.0, 2.0, 2.0]),
    "zeros": (lambda x: (x.norm(), x.std(), x.prod(), x**0, x**2, 0 ** (x + 1)), [0.0, 0.0]),
    "one-zero": (torch.prod, [2.0, 0.0, 3.0]),
    "not-finite": (lambda x: (x.relu(), x.nan_to_num(), x.clamp(0, 1)), [math.nan, math.inf, -math.inf, 1.0]),
    "infinite-slopes": (lambda x: (x.sqrt(), x.log()), [0.0, 4.0]),
    "in-place-activations": (lambda x: (F.relu(x * 1, True), F.elu(x * 1, 2, True), F.silu(x * 1, True)), M),
    "torch-activations": (
        lambda x: (torch.relu(x), torch.threshold(x, 0.1, 2), torch.selu(x), x.sigmoid()),
        M,
    ),
    "complex": (lambda x, w: (torch.complex(x, w) * x).abs(), M, V),
    "casts": (lambda x: (x.float().type_as(x), x.to(torch.float32)), M),
    "guessed-axis": (lambda x: (F.softmax(x), F.log_softmax(x), F.softmax(x, 0, dtype=torch.float64)), M),
    "var-unbiased-first": (lambda x: (x.var(False), x.std(0, False, True)), M),
    "torch-batch-norm": (
        lambda x, w, b: [
            torch.batch_norm(x, w, b, *_statistics(x), on, 0.1, 1e-5, False) for on in (True, False)
        ],
        *(M, V, V),
    ),
    "torch-instance-norm": (
        lambda x, w, b: torch.instance_norm(x, w, b, None, None, True, 0.1, 1e-5, False),
        *((2, 4, 3), V, V),
    ),
    "torch-embedding": (lambda w: torch.embedding(w, LABELS), (5, 2)),
    "sparse-embedding": (lambda w: F.embedding(LABELS, w, sparse=True), (5, 2)),
    "dropout-of-zeros": (lambda x: (F.dropout(x * 0, 0.5), torch.dropout(x.relu().T, 0.2, True)), (8, 9)),
    "dropout-off": (lambda x: (F.dropout(x, 1), F.dropout(x, 0.5, False) * 1), M),
    "channel-dropout": (
        lambda x: (F.dropout1d(x * 0), F.dropout1d(x[0]), F.dropout2d(x[None] * 0)),
        (3, 8, 2),
    ),
    "pool-indices": (
        lambda x: [
            getattr(F, f"{kind}max_pool{n}d")(x[(0,) * (3 - n)], 2, return_indices=indices)
            for kind in ("", "adaptive_")
            for n in (1, 2, 3)
            for indices in (False, True)
        ],
        (2, 4, 4, 5),
    ),
    "ignored-labels": (
        lambda x: [F.cross_entropy(x, LABELS, ignore_index=0, label_smoothing=s) for s in (0, 0.2)],
        M,
    ),
    "weighted-smoothing": (
        lambda x: F.cross_entropy(x, LABELS, x.new_tensor([1, 2, 3, 4]), label_smoothing=0.1),
        M,
    ),
    "soft-labels": (
        lambda x, t: F.cross_entropy(x, t, x.new_tensor([1, 2, 3, 4]), label_smoothing=0.1),
        M,
        M,
    ),
    "margins": (
        lambda x, w: (
            F.margin_ranking_loss(x, w, x.new_ones(3), 1),
            F.hinge_embedding_loss(x, -x.new_ones(3)),
        ),
        *([1.0, 3.0, 0.0], [0.0, 0.0, 0.0]),
    ),
    "ranking": (lambda x, w: F.margin_ranking_loss(x, w, x.new_tensor([1, -1, 1, -1]), 0.5), V, V),
    "median-ties": (lambda x: (x.median(), x.kthvalue(2).values), [1.0, 2.0, 2.0, 3.0]),
    "probability-targets": (lambda x, t: F.binary_cross_entropy(x.sigmoid(), t.sigmoid()), M, M),
    "attention-bias": (
        lambda q, k, b: F.scaled_dot_product_attention(q, k, k * 2, b),
        (2, 3, 5),
        (2, 4, 5),
        M,
    ),
    "attention-empty-row": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k * 2, MASK & MASK[:, :1]),
        *((1, 2, 3, 5), (1, 2, 4, 5)),
    ),
    "self-attention": (
        lambda x, *w: (_attend(x, w), _attend(x, w, need_weights=False)[0]),
        (3, 2, 4),
        *HEADS,
    ),
    "self-attention-unbatched": (lambda x, *w: _attend(x, w, average_attn_weights=False), M, *HEADS),
    "cross-attention": (
        lambda x, memory, *w: _attend(x, w, memory, attn_mask=~MASK, key_padding_mask=PADDING),
        *((3, 2, 4), (4, 2, 4), *HEADS),
    ),
    "attention-dropout": (
        lambda x, *w: [_attend(x, w, None, 0.4, need_weights=asked)[0] for asked in (True, False)],
        *((3, 2, 4), *HEADS),
    ),
}


def _own_calls(function, specifications, dtype):
    leaves = [
        (
            torch.tensor(s, dtype=dtype) if isinstance(s, list) else torch.randn(s, dtype=dtype)
        ).requires_grad_()
        for s in specifications
    ]
    return [(lambda: function(*leaves), leaves)]


OWN = {
    f"{name}-{str(dtype).removeprefix('torch.')}": partial(_own_calls, function, specifications, dtype)
    for dtype, table in ((torch.float64, ANY | REAL), (torch.complex128, ANY))
    for name, (function, *specifications) in table.items()
}
