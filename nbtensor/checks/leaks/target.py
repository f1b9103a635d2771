"""A prediction that sees its own target."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from nbtensor.checks.leaks.sight import Sight, Suspect, positions, training_losses
from nbtensor.findings import Finding, measures, words
from nbtensor.findings.context import Context, is_trainable
from nbtensor.findings.updates import behind
from nbtensor.recording import Op, Value
from nbtensor.recording.op_facts import MOVES, named

_BY_CLASS = named("cross_entropy nll_loss")
_RECURRENT = named("lstm gru rnn_tanh rnn_relu")
#: These sum a whole sequence up, as an autoencoder's bottleneck does, or take statistics over it.
_SUMMARIES = named("mean sum max amax batch_norm adaptive_avg_pool1d")
#: Targets are taken to be the inputs again only if so many agree, and so many of those differ.
_MIN_PAIRS, _MIN_DISTINCT = 6, 3


@dataclass(frozen=True, slots=True)
class _Alignment:
    """The targets are the input's own elements, `shift` positions further along `axis`."""

    #: The value in which to look for gradient: the input itself or, for ids, what they were looked up as.
    entry: Value
    axis: int
    shift: int
    #: Each target's place among the flattened targets, laid out like the input. -1 where it is not compared.
    places: Tensor


def target_suspects(context: Context) -> Iterator[Suspect]:
    """The targets are the input shifted, and a prediction sees the position that holds its target.

    A masked language model's targets are not in its input. An autoencoder sees all of its input by design,
    and a prefix is not scored. A decoder that is rightly masked may have an encoder that sees everything.
    """
    for loss in training_losses(context):
        prediction, target = loss.inputs[:2]
        if target.data is None or target.requires_grad or not target.shape:
            continue
        by_class = loss.name in _BY_CLASS and not target.dtype.is_floating_point
        if not by_class and target.shape != prediction.shape:
            continue
        scored = _scored(prediction, by_class)
        made_from = sorted(behind([prediction], past_cuts=True), key=lambda value: value.index)
        found = [
            alignment
            for given, entry in _inputs(context, made_from, by_class)
            if scored is not None and (alignment := _align(given, entry, target.data.cpu(), scored, by_class))
        ]
        if found:
            place = _late_place(max(found, key=lambda alignment: alignment.shift > 0))
            index = [int(at) for at in torch.unravel_index(torch.tensor(place), target.shape)]
            if by_class:
                index.insert(1, int(target.data.flatten()[place]))
            yield Suspect(prediction, tuple(index), partial(_judge, context, loss, made_from, found, place))


def _scored(prediction: Value, by_class: bool) -> Tensor | None:
    """For each target, whether the loss counts it: it may be ignored, or masked afterwards."""
    gradient = measures.real_elements(measures.gradient(prediction, min(prediction.gradients, default=0)))
    if gradient is None:
        if prediction.gradients:
            raise RuntimeError(f"the gradient of {prediction.name} did not fit in max_bytes")
        return None
    return (gradient.any(1) if by_class else gradient != 0).cpu()


def _inputs(context: Context, made_from: list[Value], by_class: bool) -> Iterator[tuple[Tensor, Value]]:
    """The numbers of each sequence that enters the model, and the value in which it does."""
    for value in made_from:
        if by_class and (ids := _looked_up(value)) is not None and ids.data is not None:
            yield ids.data.cpu(), value
        elif not by_class and len(value.shape) > 1 and value.kind in ("input", "result"):
            is_read = any(any(map(is_trainable, op.inputs)) for op in context.readers(value))
            if value.data is not None and not value.requires_grad and is_read:
                yield value.data.cpu(), value


def _looked_up(value: Value) -> Value | None:
    """The ids that this value has a vector for, by an embedding, `table[ids]` or `one_hot`."""
    op = value.op
    if op is None or not op.inputs or not value.dtype.is_floating_point:
        return None
    if op.name in MOVES and (maker := op.inputs[0].op) and maker.name == "one_hot":
        op = maker
    ids = op.inputs[-1] if op.name == "getitem" and is_trainable(op.inputs[0]) else op.inputs[0]
    is_lookup = op.name in ("embedding", "getitem", "one_hot") and not ids.dtype.is_floating_point
    return ids if is_lookup and ids.shape == value.shape[:-1] else None


def _align(given: Tensor, entry: Value, target: Tensor, scored: Tensor, by_class: bool) -> _Alignment | None:
    for axis in reversed(range(given.dim())):
        length = given.shape[axis]
        others = given.numel() // max(length, 1)
        if length < 3 or not others or target.numel() % others or target.dtype != given.dtype:
            continue
        shape = (*given.shape[:axis], target.numel() // others, *given.shape[axis + 1 :])
        if not 1 < shape[axis] <= length + 1 or (not by_class and shape != target.shape):
            continue
        places = torch.arange(target.numel()).view(shape).masked_fill(~scored.reshape(shape), -1)
        # Numbers that are their own targets are being reconstructed. Ids may be labels that were not shifted.
        for shift in range(0 if by_class else 1, min(max(length - shape[axis], 0) + 2, length - 1)):
            count = min(shape[axis], length - shift)
            compared = places.narrow(axis, 0, count) >= 0
            wanted = target.reshape(shape).narrow(axis, 0, count)[compared]
            agree = torch.equal(wanted, given.narrow(axis, shift, count)[compared])
            if agree and len(wanted) >= _MIN_PAIRS and len(wanted.unique()) >= _MIN_DISTINCT:
                return _Alignment(entry, axis, shift, places.narrow(axis, 0, count))
    return None


def _late_place(alignment: _Alignment) -> int:
    """A target that lies past any prefix, with some input left after it if there can be."""
    places = alignment.places.movedim(alignment.axis, -1)
    places = places.reshape(-1, places.shape[-1])
    counts = (places >= 0).sum(1)
    row = places[int((counts == counts.max()).nonzero()[-1])]
    scored = (row >= 0).nonzero().flatten().tolist()
    early = scored[: max(len(scored) - 2, (len(scored) + 1) // 2)]
    # A leak within blocks of tokens does not show at the end of one, which is usually at an odd position.
    return int(row[next((at for at in reversed(early[-2:]) if at % 2 == 0 and at), early[-1])])


def _judge(
    context: Context, loss: Op, made_from: list[Value], found: list[_Alignment], place: int, sight: Sight
) -> Finding | None:
    findings = []
    for alignment in found:
        where, mask = (alignment.places == place).nonzero(), sight.seen(alignment.entry)
        if not len(where) or mask is None:
            continue
        at, seen = int(where[0, alignment.axis]) + alignment.shift, positions(mask, alignment.axis)
        if at in seen:
            findings.append(_explain(context, loss, made_from, alignment, at, seen, sight))
        elif alignment.shift > 0 and seen[-1] == at - 1:
            return None
    return next(filter(None, findings), None)


def _explain(
    context: Context,
    loss: Op,
    made_from: list[Value],
    alignment: _Alignment,
    at: int,
    seen: list[int],
    sight: Sight,
) -> Finding | None:
    """`at` is the position of the target in the input, and `seen` those that its prediction depends on."""
    length, prediction = alignment.entry.shape[alignment.axis], loss.inputs[0]
    results = [value for value in reversed(made_from) if value.index >= alignment.entry.index]
    lasts = (_last_seen(sight.seen(value), length) for value in results if length in value.shape)
    own = next((last for last in lasts if last is not None), at)
    if own >= at:
        if seen[-1] > own or seen[0] == at or own == length - 1:
            return None
        message = (
            f"{words.call(loss)} scores the prediction at position {own} against the input at position {at}, "
            "which that prediction has seen. The model learns to copy its input."
        )
        fix = "Shift the labels: compare `logits[:, :-1]` with `tokens[:, 1:]`."
        return context.finding("target-leak", loss, message, fix, (alignment.entry, prediction, loss))
    op = _mixing_op(results, sight, length, at) if alignment.shift else None
    if op is None or _sums_up(op, sight, length):
        return None
    message = (
        f"{words.call(op)} lets position {own} see position {at}, whose input is its target in "
        f"{words.call(loss)}. The model learns to copy it."
    )
    fix = (
        "Pad on the left only, so that no output sees a later input."
        if op.name.startswith("conv")
        else "Use `bidirectional=False`."
        if op.name in _RECURRENT
        else "Mask later positions with -inf before the softmax on every path, or pass `is_causal=True`."
    )
    return context.finding("target-leak", op, message, fix, (op, *op.outputs, prediction, loss))


def _sums_up(op: Op, sight: Sight, length: int) -> bool:
    """Whether the op gives one summary of the whole sequence, as a recurrent layer's last state is."""
    if op.name in _RECURRENT:
        return sight.seen(op.outputs[0]) is None
    return op.name in _SUMMARIES and length in op.inputs[0].shape


def _last_seen(mask: Tensor | None, length: int) -> int | None:
    """The last position in sight along the sequence. Of two axes of its length, the one that ends sooner."""
    if mask is None:
        return None
    return min(
        (positions(mask, at)[-1] for at, size in enumerate(mask.shape) if size == length), default=None
    )


def _mixing_op(results: list[Value], sight: Sight, length: int, at: int) -> Op | None:
    """The last op that sends a gradient as far along the sequence as `at`. `results` come last first.

    If that op only moves or pads, it is the next one on the way to the prediction that does more.
    """
    computing = None
    for op in dict.fromkeys(value.op for value in results if value.op):
        computing = computing if op.name in MOVES or op.name == "pad" else op
        given = (value for value in op.inputs if length in value.shape and not is_trainable(value))
        if any((_last_seen(sight.seen(value, op), length) or 0) >= at for value in given):
            return computing
    return None
