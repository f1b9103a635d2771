"""Ops that remove or reorder an axis, and losses."""

from nbtensor.axes.call import Call, rule
from nbtensor.axes.facts import Follows, Taken
from nbtensor.axes.rules.elementwise import pointwise
from nbtensor.recording import Value
from nbtensor.recording.op_facts import named

#: For each reduction: where `dim` is among its arguments, and its default. None means every axis.
_DIM = {
    **dict.fromkeys(
        named("""
            sum nansum mean nanmean prod amax amin aminmax max min argmax argmin all any median nanmedian
            logsumexp special_logsumexp count_nonzero std var std_mean var_mean
        """),
        (1, None),
    ),
    **dict.fromkeys(named("norm linalg_norm linalg_vector_norm"), (2, None)),
    "linalg_matrix_norm": (2, (-2, -1)),
    "kthvalue": (2, -1),
    "mode": (1, -1),
}


@rule(_DIM)
def reduction(call: Call) -> None:
    position, default = _DIM[call.op.name]
    given = call.argument(position, "dim", default)
    if isinstance(given, Value) or "other" in call.op.kwargs:  # the `max` or `min` of two tensors
        return pointwise(call)
    if not call.y:
        return None
    every = given is None or isinstance(given, bool) or given in ((), [])
    dims = range(len(call.x)) if every else call.dims(given)
    if len(call.y) < len(call.x):
        kept = [axis for at, axis in enumerate(call.x) if at not in dims]
        return call.broadcast([kept], *call.results) if len(kept) == len(call.y) else None
    call.found += (Follows(result[dim], call.x[dim]) for dim in dims for result in call.results)
    return call.others(dims)


@rule("sort argsort topk")
def ordered(call: Call) -> None:
    if call.x:
        dim = call.dim(2 if call.op.name == "topk" else 1, default=-1)
        call.others([dim])
        call.same([], (result[dim] for result in call.results))
        for result in call.results:
            call.take(call.x[dim], result[dim])


@rule("diff")
def diff(call: Call) -> None:
    dim = call.dim(2, default=-1)
    call.others([dim])
    call.resize(call.x[dim], call.y[dim])


@rule("fft_fft fft_ifft fft_rfft fft_irfft multinomial")
def transformed(call: Call) -> None:
    dim = len(call.x) - 1 if call.op.name == "multinomial" else call.dim(2, default=-1)
    call.others([dim])
    call.found.append(Taken(call.x[dim], call.y[dim], None))


@rule("cosine_similarity pairwise_distance linalg_vecdot")
def compared(call: Call) -> None:
    pair = [call.axes(value) for value in call.op.inputs[:2]]
    rank = max(map(len, pair))
    dim = rank - 1 if call.op.name == "pairwise_distance" else None
    if dim is None:
        dim = call.dim(2, default=1 if call.op.name == "cosine_similarity" else -1, rank=rank)
    result = [at if at != dim else None for at in range(rank) if at != dim or len(call.y) == rank]
    call.subscripts([(axes, range(rank - len(axes), rank)) for axes in pair], result)


@rule("cross_entropy nll_loss multi_margin_loss", layer=True)
def classification(call: Call) -> None:
    scores, target = call.x, call.axes(call.argument(1, "target"))
    if not scores:
        return
    dim = min(1, len(scores) - 1)
    examples = [axis for at, axis in enumerate(scores) if at != dim]
    call.name([scores[dim]], "class")
    call.guess("loss" if len(examples) == 1 else "rows", examples)
    weight = call.argument(4 if call.op.name == "multi_margin_loss" else 2, "weight")
    call.same([scores[dim], *call.weight(weight)])
    if call.y and examples:
        call.broadcast([examples], call.y)
    has_probabilities = len(target) == len(scores) and call.op.inputs[1].dtype.is_floating_point
    if has_probabilities:
        call.same([scores[dim], target[dim]])
        target = [axis for at, axis in enumerate(target) if at != dim]
    for pair in zip(examples, target, strict=False):
        call.same(pair, in_loss=True)


@rule("""
    mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits kl_div
    soft_margin_loss hinge_embedding_loss poisson_nll_loss margin_ranking_loss
""")
def elementwise_loss(call: Call) -> None:
    call.broadcast(map(call.axes, call.op.inputs), call.y)


@rule("triplet_margin_loss multilabel_soft_margin_loss multilabel_margin_loss cosine_embedding_loss")
def loss_of_rows(call: Call) -> None:
    rows = [call.axes(value) for value in call.op.inputs if len(value.shape) == len(call.x)]
    call.broadcast([axes[-1:] for axes in rows])
    call.broadcast([axes[:-1] for axes in rows], call.y)
    call.guess("loss" if len(call.x) == 2 else "rows", call.x[:-1])


@rule("ctc_loss")
def ctc(call: Call) -> None:
    call.name(call.x, *(("time", "batch", "class") if len(call.x) == 3 else ("time", "class")))
    call.broadcast([call.x[1:-1]], call.y)
