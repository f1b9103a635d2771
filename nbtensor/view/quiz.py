"""The questions of practice mode. `extension/src/viewer/quiz/question.ts` describes each field."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any

from nbtensor.common.words import has_operator, shorten
from nbtensor.explain import notation
from nbtensor.explain.names import Names
from nbtensor.explain.quiz import number_of, path_of
from nbtensor.recording import Contribution, Gradient, Pass, Recording, Step, Value
from nbtensor.view.explanations import Explainer
from nbtensor.view.folds.first_picture import MAX_NODES
from nbtensor.view.labels import call_text
from nbtensor.view.numbers import encode
from nbtensor.view.scene import first_graph
from nbtensor.view.schema import Explanation, Json

_MAX_QUESTIONS = 100
_MAX_USES = 4
_MAX_CALL_LENGTH = 64


def as_quiz(options: Json, recording: Recording, depth: int | None, explainer: Explainer) -> Json:
    """The options with the questions added, opening no later than the end of the forward pass."""
    phases = [step.phase for step in recording.steps]
    forward = phases.index("backward") if "backward" in phases else len(phases)
    step = forward if options["step"] is None else min(options["step"], forward)
    explain = cache(explainer.explain)
    questions = [
        _question(at, value, run, explain, explainer.digits)
        for at, value, run in islice(_asked(recording, depth), _MAX_QUESTIONS)
    ]
    return {**options, "step": step, "quiz": questions}


def _asked(recording: Recording, depth: int | None) -> Iterator[tuple[int, Value, Pass]]:
    """The gradients on the first picture's cards, each with the position at which it would be shown."""
    graph = first_graph(recording, depth, 10 * MAX_NODES)
    steps = [step for step in recording.steps if step.phase == "backward"]
    # Ask only about passes through ops that are drawn. A training loop's later turns are folded.
    in_view = [step for step in steps if not graph.is_sealed(step.op)] or steps[:1]
    found = []
    for run in (recording.passes[i] for i in {step.pass_index for step in in_view} if i is not None):
        for value in graph.shown:
            if _can_be_predicted(value, run):
                parts = value.gradients[run.index].contributions
                at = max((graph.index.position(part.op, "backward", run.index) for part in parts), default=0)
                order = (bool(parts), parts[-1].positions if parts else (), value.index)
                found.append((at or graph.index.position(None, "backward", run.index), order, value, run))
    return ((at, value, run) for at, _, value, run in sorted(found, key=lambda entry: entry[:2]))


def _can_be_predicted(value: Value, run: Pass) -> bool:
    gradient = value.gradients.get(run.index)
    if gradient is None or gradient.partial or (run.error and gradient.kept is None):
        return False
    if value.recording.is_cut and gradient.contributions and _has_unseen_part(gradient):
        return False
    has_answer = value.shape.numel() != 1 or number_of(gradient.total) is not None
    return has_answer and (bool(gradient.contributions) or value is _target(run))


def _has_unseen_part(gradient: Gradient) -> bool:
    """Whether a scalar's gradient is more than its contributions, as when it was used after `max_ops`."""
    total, parts = number_of(gradient.total), [number_of(part.data) or 0 for part in gradient.contributions]
    return total is not None and abs(total - sum(parts)) > 1e-4 * sum(map(abs, parts))


def _target(run: Pass) -> Value | None:
    """What a pass differentiated, if that is one scalar with a seed of 1."""
    seed = run.roots[0].gradients.get(run.index) if len(run.roots) == 1 else None
    return run.roots[0] if seed and number_of(seed.total) == 1 else None


def _question(at: int, value: Value, run: Pass, explain: Callable[[Step], Explanation], digits: int) -> Json:
    gradient, name = value.gradients[run.index], notation.shorten(value.name)
    parts = gradient.contributions
    worked = []
    for op in dict.fromkeys(part.op for part in parts[-_MAX_USES:]):
        # If one step cannot be explained, the quiz must still open.
        with suppress(Exception):
            terms = explain(Step("backward", op, run.index))["parts"]
            worked += [{**part, "picture": []} for part in terms if part["value"] == value.index]
    return {
        "at": at,
        "pass": run.index,
        "value": value.index,
        "name": name,
        "gradient": _derivative(run, value, name),
        "shape": list(value.shape),
        "answer": _encoded(number_of(gradient.total)),
        "data": _encoded(number_of(value.data)),
        "given": [] if _target(run) else [_seed(run, root) for root in run.roots[:_MAX_USES]],
        "useCount": len(parts),
        "uses": [_use(part, run, digits) for part in parts[-_MAX_USES:]],
        "worked": worked,
    }


def _use(part: Contribution, run: Pass, digits: int) -> Json:
    op, path = part.op, path_of(part, run.index, digits)
    result = op.outputs[0]
    name = Names(op, run.index).word(result)
    # Inside torch's own modules, the user's nearest expression is the call of the whole module.
    written = op.source.expression if op.source and not op.module else ""
    return {
        "op": op.index,
        "call": shorten(" ".join((written or call_text(op)).split()), _MAX_CALL_LENGTH),
        "name": name,
        "gradient": _derivative(run, result, name),
        "shape": list(result.shape),
        "sent": _encoded(path.sent),
        "above": _encoded(path.above),
        "slope": _encoded(path.slope),
        "byHand": _encoded(path.by_hand),
    }


def _seed(run: Pass, root: Value) -> Json:
    seed = root.gradients.get(run.index)
    return {
        "gradient": _derivative(run, root, notation.shorten(root.name)),
        "shape": list(root.shape),
        "answer": _encoded(number_of(seed.total) if seed and not seed.contributions else None),
    }


def _derivative(run: Pass, value: Value, name: str) -> str:
    target = _target(run)
    # A loop that ends in `h.backward()` has earlier values called h, and ∂h/∂h would read as 1.
    shares_name = target is not None and target is not value and target.name == value.name
    words = (notation.shorten(target.name) + "_last" * shares_name if target else "L", name)
    return "/".join(f"∂({word})" if has_operator(word, "+-*/@ ") else f"∂{word}" for word in words)


def _encoded(number: float | None) -> Any:
    return None if number is None else encode(number)
