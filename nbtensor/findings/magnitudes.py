"""A gradient that shrinks or grows by many orders of magnitude on its way to a parameter."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from nbtensor.findings import measures, words
from nbtensor.findings.finding import Finding
from nbtensor.findings.survey import Survey
from nbtensor.findings.vocabulary import is_scratch, is_variable, line_of
from nbtensor.recording import Op, Pass, Value
from nbtensor.recording.op_facts import base_name, is_linear, is_loss, named

#: Only a gradient below or above these sizes is looked into.
TINY, HUGE = 1e-5, 1e3
#: Powers of ten by which many ops together must shrink or grow it, and by which a single op must.
SHRINKS, GROWS = 5.5, 3.0
SHRINKS_AT_ONCE, GROWS_AT_ONCE = 8.0, 4.5

#: One op that is a whole loop.
_RECURRENT = named("rnn_tanh rnn_relu lstm gru")
_PRODUCTS = named("mul div prod cumprod matmul") | _RECURRENT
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
    (
        "exploding",
        "at once",
    ): "Keep its argument away from where it is so steep: clamp it, or add an epsilon.",
}


class Link(NamedTuple):
    """An op on the way from a value to the loss. Gains are powers of ten, and the sums run to the loss."""

    op: Op
    result: Value
    gain: float
    total: float
    #: The links with the least and the greatest gain, from this one to the loss.
    least: float
    most: float
    #: As `total`, but from where the gradient was greatest.
    fall: float


class _Route:
    """Follows each value's largest contribution up to the loss."""

    def __init__(self, run: Pass) -> None:
        self._index = run.index
        self._links: dict[Value, Link | None] = {}
        self._sizes: dict[Value, float] = {}

    def size(self, value: Value) -> float:
        if value not in self._sizes:
            self._sizes[value] = measures.size(measures.gradient(value, self._index)) or 0.0
        return self._sizes[value]

    def link(self, start: Value) -> Link | None:
        hops, value = [], start
        while value not in self._links:
            self._links[value] = None
            if hop := self._hop(value):
                hops.append((value, *hop))
                value = hop[1]
        for value, op, result in reversed(hops):
            above, gain = self._links[result], self._gain(value, op, result)
            total, least, most, fall = above[3:] if above else (0.0, 0.0, 0.0, 0.0)
            sums = total + gain, min(least, gain), max(most, gain), min(fall + gain, 0.0)
            self._links[value] = Link(op, result, gain, *sums)
        return self._links[start]

    def links(self, start: Value) -> list[Link]:
        links, link = [], self.link(start)
        while link is not None:
            links.append(link)
            link = self._links[link.result]
        return links

    def _hop(self, value: Value) -> tuple[Op, Value] | None:
        parts = value.gradients[self._index].contributions
        if not parts:
            return None
        op = parts[0].op
        if len(parts) > 1:
            sizes = [measures.size(part.kept) or 0 for part in parts]
            # A loop that grows its state gives a shared weight as much at its first turn as at its last.
            enough = max(sizes) / (3 if is_variable(value) else 1)
            op = next(
                (part.op for part, size in zip(parts[::-1], sizes[::-1], strict=True) if size >= enough), op
            )
        results = [result for result in op.outputs if self._index in result.gradients and result is not value]
        return (op, max(results, key=self.size)) if results else None

    def _gain(self, value: Value, op: Op, result: Value) -> float:
        below, above = self.size(value), self.size(result)
        # A parameter's own step may cancel, as a key's bias does, and a loss's scale is the user's choice.
        weighs = result.shape.numel() == 1 and is_linear(op) and value.shape.numel() > 1
        if (
            (value.kind == "parameter" and not (op.name in _RECURRENT and below > above))
            or value.hooked
            or weighs
            or not (0 < below < math.inf and 0 < above < math.inf)
        ):
            return 0.0
        return math.log10(below) - math.log10(above)


def vanishing(survey: Survey) -> Iterator[Finding]:
    """A parameter's gradient is tiny because op after op has shrunk it.

    The one op that shrinks it most is left out of the count, since a converged loss, a small weight
    on a term or a layer's scale does that in one step. Early turns of a loop may fade while its shared
    weights learn from the later ones, which is no finding.
    """
    for run in _distinct(survey):
        route, found = _Route(run), []
        tiny = TINY * max(1.0, survey.loss_size(run))
        for end in survey.ends[run.index]:
            if route.size(end) < tiny and not is_scratch(end) and (link := route.link(end)):
                steady = link.fall - link.least <= -SHRINKS
                if steady or (link.least <= -SHRINKS_AT_ONCE and link.total <= -SHRINKS_AT_ONCE):
                    found.append((not steady, link.total, end))
        if found:
            at_once, _, end = min(found, key=lambda item: item[:2])
            links = route.links(end)
            worst = min(links, key=lambda link: link.gain).op
            if _is_in_small_units(links, worst, route.size(end), survey.loss_size(run)):
                continue
            if not at_once or (base_name(worst) in _PRODUCTS and not _is_learned_scale(worst, end)):
                yield _explain(survey, run, "vanishing", end, route, links, -1, at_once)
                return


def exploding(survey: Survey) -> Iterator[Finding]:
    """A parameter's gradient is huge because op after op has grown it, or one op near a pole has.

    A large loss, or one that is scaled up on purpose, raises every gradient alike, and is no finding.
    """
    for run in _distinct(survey):
        route, found = _Route(run), []
        for end in survey.ends[run.index]:
            if HUGE < route.size(end) < math.inf and (link := route.link(end)):
                found.append((link.total - link.most, link.most, end))
        if not found:
            continue
        end = max(found, key=lambda item: item[0])[2]
        links = route.links(end)
        gains = sorted(link.gain for link in links if not _scores(survey, link))
        at_once = sum(gains[:-1]) < GROWS or sum(gain > 0.05 for gain in gains) < 5
        if at_once:
            end = max(found, key=lambda item: item[1])[2]
            links = route.links(end)
            worst = max(links, key=lambda link: link.gain)
            if not _is_pole(worst) or route.size(end) < 10 * HUGE * _scale(survey, run, worst.op):
                continue
        yield _explain(survey, run, "exploding", end, route, links, 1, at_once)
        return


def _distinct(survey: Survey) -> list[Pass]:
    """The first and the last few passes: a loop's turns are much alike."""
    return list(dict.fromkeys(survey.finished[:4] + survey.finished[-4:]))


def _is_in_small_units(links: list[Link], worst: Op, size: float, loss: float) -> bool:
    """Whether a step or two made the loss as small as they made its gradient."""
    return size > 1e-3 * loss and "prod" not in worst.name and sum(link.gain < -0.5 for link in links) < 4


def _is_learned_scale(op: Op, end: Value) -> bool:
    return op.name in ("mul", "div", "matmul") and any(
        is_variable(value) and value is not end for value in op.inputs
    )


def _scores(survey: Survey, link: Link) -> bool:
    """Whether the op is the loss's own formula, whose slope is as large as the error is."""
    return link.result in survey.terms and (is_loss(link.op) or link.result.shape.numel() == 1)


def _is_pole(link: Link) -> bool:
    op = link.op
    if link.gain < GROWS_AT_ONCE or base_name(op) not in _SINGULAR:
        return False
    if base_name(op) == "pow":
        return isinstance(op.args[-1], float | int) and op.args[-1] < 1
    return base_name(op) != "div" or len(op.inputs) == 2 or op.args[0] is not op.inputs[0]


def _scale(survey: Survey, run: Pass, op: Op) -> float:
    """What the gradient's size is measured against. An exponential makes the loss as large as its slope."""
    return 1.0 if base_name(op) == "exp" else max(1.0, min(survey.loss_size(run), 1e3))


def _explain(
    survey: Survey,
    run: Pass,
    kind: str,
    end: Value,
    route: _Route,
    links: list[Link],
    sign: int,
    at_once: bool,
) -> Finding:
    def line(link: Link) -> object:
        return line_of(link.op.source)

    blamed = [max(links, key=lambda link: sign * link.gain)]
    if not at_once:
        lines: dict[object, float] = defaultdict(float)
        counts = Counter(map(line, links))
        for link in links:
            if not (counts[line(link)] < 3 and _scores(survey, link)):
                lines[line(link)] += sign * link.gain
        top = max(lines, key=lambda key: lines[key], default=line(blamed[0]))
        blamed = [link for link in links if line(link) == top]
    by_site: dict[object, list[Link]] = {}
    for link in blamed:
        by_site.setdefault((link.op.name, link.op.source), []).append(link)
    repeats = max(by_site.values(), key=lambda same: sign * sum(link.gain for link in same))
    op, gain = max(repeats, key=lambda link: sign * link.gain).op, sum(link.gain for link in blamed)
    effect = f"{'shrinks' if sign < 0 else 'grows'} the gradient {_times(sign * gain)} times"
    if len(repeats) > 1:
        each = _times(sign * gain / len(repeats))
        effect = f"runs {len(repeats):,} times on the way back, and its line {effect} ({each} times a turn)"
    size = f"has size {words.number(route.size(end))}" if route.size(end) else "underflows to 0"
    message = (
        f"{words.call(op)} {effect}, so the gradient of {words.name(end)} "
        f"{size}, for a loss of {words.number(survey.loss_size(run))}."
    )
    path = [item for link in reversed(links) for item in (link.result, link.op)]
    step = survey.steps(run)[op] + 1
    fix = _FIXES[kind, "at once" if at_once and op.name not in _RECURRENT else "steadily"]
    return survey.finding(kind, op, message, fix, [*path, end], step=step)


def _times(powers: float) -> str:
    return words.number(10 ** min(powers, 308))
