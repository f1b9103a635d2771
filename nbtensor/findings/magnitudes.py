"""A gradient that shrinks or grows by many orders of magnitude on its way to a parameter."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from nbtensor.common.words import number_in_words
from nbtensor.findings import words
from nbtensor.findings.context import Context, is_temporary, is_trainable
from nbtensor.findings.finding import Finding, file_and_line
from nbtensor.recording import Op, Pass, Value
from nbtensor.recording.op_facts import base_name, is_linear, is_loss, named

#: Only a gradient below or above these sizes is looked into.
TINY, HUGE = 1e-5, 1e3
#: Powers of ten by which many ops together must shrink or grow it, and by which a single op must.
SHRINKS, GROWS = 5.5, 3.0
SHRINKS_AT_ONCE, GROWS_AT_ONCE = 8.0, 4.5

#: Each of these is one op that runs a whole loop.
_RECURRENT = named("rnn_tanh rnn_relu lstm gru")
_PRODUCTS = named("mul div prod cumprod matmul") | _RECURRENT
#: Ops whose slope has no bound near some points.
_SINGULAR = _RECURRENT | named("""
    div reciprocal sqrt rsqrt log log2 log10 log1p pow exp tan acos asin atanh atan2 normalize
    cosine_similarity inverse linalg_inv linalg_solve logdet linalg_slogdet binary_cross_entropy svd
    linalg_svd linalg_eigh linalg_cholesky
""")
_FIXES = {
    ("vanishing", "steadily"): (
        "Add residual connections, gates or normalisation, prefer ReLU-like activations, and scale the "
        "initial weights to them, as `nn.init.kaiming_normal_` does."
    ),
    ("vanishing", "at once"): "Bring its operands nearer to 1. For a long product, sum the logarithms.",
    ("exploding", "steadily"): (
        "Start with smaller weights or normalise each turn, differentiate through fewer turns, or clip with "
        "`torch.nn.utils.clip_grad_norm_`."
    ),
    ("exploding", "at once"): (
        "Keep its argument away from where it is so steep: clamp it, or add an epsilon."
    ),
}


class Link(NamedTuple):
    """An op on the way from a value to the loss."""

    op: Op
    result: Value
    #: log10 of the factor by which the op's backward changes the gradient's norm.
    gain: float
    #: The sum, the least and the greatest of the gains from this link to the loss.
    total: float
    least: float
    most: float
    #: As `total`, but only from the link where the gradient was greatest.
    since_peak: float


class _Route:
    """Follows each value's largest contribution up to the loss."""

    def __init__(self, context: Context, run: Pass) -> None:
        self._context, self._run = context, run
        self._links: dict[Value, Link | None] = {}

    def size(self, value: Value) -> float:
        return self._context.gradient_norm(value, self._run) or 0.0

    def link(self, start: Value) -> Link | None:
        uses, value = [], start
        while value not in self._links:
            self._links[value] = None
            if use := self._largest_use(value):
                uses.append((value, *use))
                value = use[1]
        for value, op, result in reversed(uses):
            above, gain = self._links[result], self._gain(value, op, result)
            total, least, most, since_peak = above[3:] if above else (0.0, 0.0, 0.0, 0.0)
            sums = total + gain, min(least, gain), max(most, gain), min(since_peak + gain, 0.0)
            self._links[value] = Link(op, result, gain, *sums)
        return self._links[start]

    def links(self, start: Value) -> list[Link]:
        links, link = [], self.link(start)
        while link is not None:
            links.append(link)
            link = self._links[link.result]
        return links

    def _largest_use(self, value: Value) -> tuple[Op, Value] | None:
        """The op that gave a value most of its gradient, and that op's result."""
        parts = value.gradients[self._run.index].contributions
        if not parts:
            return None
        op = parts[0].op
        if len(parts) > 1:
            sizes = [self._context.norm(part.kept) or 0 for part in parts]
            # For a shared weight, take the earliest use with a share near the largest. In a loop that grows
            # its state all turns give about as much, and only the earliest is behind all the growth.
            enough = max(sizes) / (3 if is_trainable(value) else 1)
            large = [part.op for part, size in zip(parts, sizes, strict=True) if size >= enough]
            op = large[-1] if large else op
        results = [
            result for result in op.outputs if self._run.index in result.gradients and result is not value
        ]
        return (op, max(results, key=self.size)) if results else None

    def _gain(self, value: Value, op: Op, result: Value) -> float:
        below, above = self.size(value), self.size(result)
        # Count no gain for the last step to a parameter, whose sum may cancel as that of a key's bias does.
        # Nor for a hook, or for the sum or mean that makes a loss: their scale is the user's choice.
        is_last = value.kind == "parameter" and not (op.name in _RECURRENT and below > above)
        is_reduction = result.shape.numel() == 1 and is_linear(op) and value.shape.numel() > 1
        # Attention starts out almost uniform, so its queries and keys get little gradient at first.
        is_score = op.name == "scaled_dot_product_attention" and value not in op.inputs[2:] and below < above
        if (
            is_last
            or is_score
            or value.hooked
            or is_reduction
            or not (0 < below < math.inf and 0 < above < math.inf)
        ):
            return 0.0
        return math.log10(below) - math.log10(above)


def vanishing(context: Context) -> Iterator[Finding]:
    """A parameter's gradient is tiny because op after op has shrunk it.

    The one op that shrinks it most is left out of the count, since a converged loss, a small weight
    on a term or a layer's scale does that in one step. Early turns of a loop may fade while its shared
    weights learn from the later ones, which is no finding.
    """
    for run in _sampled_passes(context):
        route, found = _Route(context, run), []
        tiny = TINY * max(1.0, context.loss_norm(run))
        for leaf in context.leaves[run]:
            if route.size(leaf) < tiny and not is_temporary(leaf) and (link := route.link(leaf)):
                steady = link.since_peak - link.least <= -SHRINKS
                if steady or (link.least <= -SHRINKS_AT_ONCE and link.total <= -SHRINKS_AT_ONCE):
                    found.append((not steady, link.total, leaf))
        if found:
            at_once, _, leaf = min(found, key=lambda item: item[:2])
            links = route.links(leaf)
            worst = min(links, key=lambda link: link.gain).op
            if _is_in_small_units(links, worst, route.size(leaf), context.loss_norm(run)):
                continue
            if not at_once or (base_name(worst) in _PRODUCTS and not _is_learned_scale(worst, leaf)):
                yield _explain(context, run, "vanishing", leaf, links, at_once)
                return


def exploding(context: Context) -> Iterator[Finding]:
    """A parameter's gradient is huge because op after op has grown it, or one op near a pole has.

    A large loss, or one that is scaled up on purpose, raises every gradient alike, and is no finding.
    """
    for run in _sampled_passes(context):
        route, found = _Route(context, run), []
        for leaf in context.leaves[run]:
            if HUGE < route.size(leaf) < math.inf and (link := route.link(leaf)):
                found.append((link.total - link.most, link.most, leaf))
        if not found:
            continue
        leaf = max(found, key=lambda item: item[0])[2]
        links = route.links(leaf)
        gains = sorted(link.gain for link in links if not _is_loss_formula(context, link))
        at_once = sum(gains[:-1]) < GROWS or sum(gain > 0.05 for gain in gains) < 5
        if at_once:
            leaf = max(found, key=lambda item: item[1])[2]
            links = route.links(leaf)
            worst = max(links, key=lambda link: link.gain)
            if not _is_pole(worst) or route.size(leaf) < 10 * HUGE * _scale(context, run, worst.op):
                continue
        yield _explain(context, run, "exploding", leaf, links, at_once)
        return


def _sampled_passes(context: Context) -> list[Pass]:
    """The first and the last few passes: a loop's turns are much alike."""
    return list(dict.fromkeys(context.finished[:4] + context.finished[-4:]))


def _is_in_small_units(links: list[Link], worst: Op, size: float, loss: float) -> bool:
    """Whether a step or two made the loss as small as they made its gradient."""
    return size > 1e-3 * loss and "prod" not in worst.name and sum(link.gain < -0.5 for link in links) < 4


def _is_learned_scale(op: Op, leaf: Value) -> bool:
    return op.name in ("mul", "div", "matmul") and any(is_trainable(v) and v is not leaf for v in op.inputs)


def _is_loss_formula(context: Context, link: Link) -> bool:
    """Whether the op is the loss's own formula, whose slope is as large as the error is."""
    return link.result in context.loss_terms and (is_loss(link.op) or link.result.shape.numel() == 1)


def _is_pole(link: Link) -> bool:
    op = link.op
    if link.gain < GROWS_AT_ONCE or base_name(op) not in _SINGULAR:
        return False
    if base_name(op) == "pow":
        return isinstance(op.args[-1], float | int) and op.args[-1] < 1
    return base_name(op) != "div" or len(op.inputs) == 2 or op.args[0] is not op.inputs[0]


def _scale(context: Context, run: Pass, op: Op) -> float:
    """What the gradient's size is measured against. An exponential makes the loss as large as its slope."""
    return 1.0 if base_name(op) == "exp" else max(1.0, min(context.loss_norm(run), 1e3))


def _explain(
    context: Context, run: Pass, kind: str, leaf: Value, links: list[Link], at_once: bool
) -> Finding:
    """Report the op with the most extreme gain or, for a steady change, the line with the greatest total."""

    def line(link: Link) -> object:
        return file_and_line(link.op.source)

    sign = -1 if kind == "vanishing" else 1
    reported = [max(links, key=lambda link: sign * link.gain)]
    if not at_once:
        lines: dict[object, float] = defaultdict(float)
        counts = Counter(map(line, links))
        for link in links:
            if not (counts[line(link)] < 3 and _is_loss_formula(context, link)):
                lines[line(link)] += sign * link.gain
        top = max(lines, key=lambda key: lines[key], default=line(reported[0]))
        reported = [link for link in links if line(link) == top]
    by_site: dict[object, list[Link]] = {}
    for link in reported:
        by_site.setdefault((link.op.name, link.op.source), []).append(link)
    repeats = max(by_site.values(), key=lambda same: sign * sum(link.gain for link in same))
    op, gain = max(repeats, key=lambda link: sign * link.gain).op, sum(link.gain for link in reported)
    effect = f"{'shrinks' if sign < 0 else 'grows'} the gradient {_times(sign * gain)} times"
    if len(repeats) > 1:
        each = _times(sign * gain / len(repeats))
        effect = f"runs {len(repeats):,} times on the way back, and its line {effect} ({each} times a turn)"
    norm = context.gradient_norm(leaf, run)
    size = f"has size {number_in_words(norm)}" if norm else "underflows to 0"
    message = (
        f"{words.call(op)} {effect}, so the gradient of {words.name(leaf)} "
        f"{size}, for a loss of {number_in_words(context.loss_norm(run))}."
    )
    path = [item for link in reversed(links) for item in (link.result, link.op)]
    fix = _FIXES[kind, "at once" if at_once and op.name not in _RECURRENT else "steadily"]
    return context.finding(kind, op, message, fix, [*path, leaf], step=context.steps(run)[op])


def _times(powers: float) -> str:
    return number_in_words(10 ** min(powers, 308))
