"""The questions of practice mode. `extension/src/viewer/quiz/question.ts` describes each field."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import Any

from nbtensor.checks.marking import answer_key
from nbtensor.common.elements import dense
from nbtensor.common.words import has_operator, shorten
from nbtensor.explain import notation
from nbtensor.explain.by_hand import ByHand
from nbtensor.explain.jacobian import Index
from nbtensor.explain.names import Names
from nbtensor.explain.quiz import (
    Needed,
    choose_element,
    is_only_passed_on,
    needed_for,
    number_of,
    path_of,
    transposed,
    worked_element,
)
from nbtensor.explain.uses import turn_of, written
from nbtensor.recording import Contribution, Gradient, Pass, Recording, Step, Value
from nbtensor.recording.turns import turn_name
from nbtensor.view.explanations import Explainer
from nbtensor.view.folds.first_picture import MAX_NODES
from nbtensor.view.labels import call_text
from nbtensor.view.numbers import encode, encode_all
from nbtensor.view.scene import first_graph
from nbtensor.view.schema import Json

_MAX_QUESTIONS = 100
#: How many of a value's uses a hint can name, and how many are worked or listed.
_MAX_USES, _MAX_LISTED = 8, 4
_MAX_CALL_LENGTH = 64
#: The digits of a question's own numbers, where those on the cards are too few to answer it.
_MORE_DIGITS = 7


def as_quiz(options: Json, recording: Recording, depth: int | None, explainer: Explainer) -> Json:
    """The options with the questions added, opening no later than the end of the forward pass."""
    phases = [step.phase for step in recording.steps]
    forward = phases.index("backward") if "backward" in phases else len(phases)
    step = forward if options["step"] is None else min(options["step"], forward)
    with notation.significant_digits(explainer.digits):
        questions = list(islice(_questions(recording, depth, explainer), _MAX_QUESTIONS))
    return {**options, "step": step, "quiz": questions}


def _questions(recording: Recording, depth: int | None, explainer: Explainer) -> Iterator[Json]:
    """A tensor is asked for one element or, if none can be worked out by hand, for its shape."""
    by_hand = cache(partial(ByHand, jacobians=explainer.jacobians))
    elements: list[tuple[Index, float]] = []
    for at, value, run in _asked(recording, depth):
        working, is_tensor = by_hand(run.index), value.shape.numel() != 1
        # Its numbers are on the next card already. A leaf is what the pass is for, so it is asked anyway.
        if is_tensor and value.op and is_only_passed_on(value, working):
            continue
        index = choose_element(value, working, elements) if is_tensor else None
        question = _Question(value, index or (), run, working, explainer)
        if index and question.answer is not None:
            elements.append((index, question.answer))
        yield {"at": at, **question.as_json()}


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


@dataclass(frozen=True)
class _Question:
    """It is about one element of a value's gradient or, with an empty `index`, about all of it."""

    value: Value
    index: Index
    run: Pass
    by_hand: ByHand
    explainer: Explainer

    @property
    def gradient(self) -> Gradient:
        return self.value.gradients[self.run.index]

    @property
    def answer(self) -> float | None:
        return number_of(self.gradient.total, self.index)

    def as_json(self) -> Json:
        value, run, parts = self.value, self.run, self.gradient.contributions
        return {
            "pass": run.index,
            "value": value.index,
            "name": self._name(),
            "gradient": _derivative(run, value, _name(value), self.index),
            "shape": list(value.shape),
            "answer": _encoded(self.answer),
            "data": _encoded(number_of(value.data, self.index)),
            "given": [] if _target(run) else [_seed(run, root) for root in run.roots[:_MAX_LISTED]],
            "useCount": len(parts),
            "uses": [self._use(part) for part in parts[-_MAX_USES:]],
            **(self._element() if self.index else {"worked": self._worked_steps()}),
            **({} if self.answer is None else self._numbers()),
        }

    def _name(self) -> str:
        return _bracketed(_name(self.value)) + str(list(self.index)) if self.index else _name(self.value)

    def _numbers(self) -> Json:
        """The right answers, and the numbers to work them out from if the cards do not show those."""
        digits = [self.explainer.digits]
        if self.by_hand.needs_more_digits(self.value, digits[0])[self.index]:
            digits.append(max(digits[0], _MORE_DIGITS))
        key = answer_key(self.value, self.by_hand, digits)
        accepted = dict.fromkeys(float(f"{float(result[self.index]):.7g}") for result in key.accepted)
        results = [result for part in self.gradient.contributions[-1:] for result in part.op.outputs]
        is_on_cards = not (self.index or digits[1:] or any(result.shape.numel() > 1 for result in results))
        return {
            "accepted": list(map(encode, accepted)),
            "tolerance": float(key.tolerance[self.index]),
            "needs": [] if is_on_cards else self._needs(digits[-1]),
        }

    def _needs(self, digits: int) -> list[Json]:
        *earlier, last = self.gradient.contributions
        if len(earlier) < _MAX_LISTED:
            labels = [f"sent by {_call(part)}" for part in earlier]
            arrived = [number_of(part.data, self.index) for part in earlier]
        else:
            labels = [f"sent by {len(earlier):,} other uses"]
            arrived = [sum(number_of(part.data, self.index) or 0 for part in earlier)]
        so_far = [
            {
                "label": label,
                "of": "gradient",
                "shape": [],
                "numbers": [encode(n)],
                "used": [0],
                "digits": digits,
            }
            for label, n in zip(labels, arrived, strict=True)
            if n is not None
        ]
        return [*(self._need(need, digits) for need in needed_for(last, self.by_hand, self.index)), *so_far]

    def _need(self, need: Needed, digits: int) -> Json:
        name = Names(self.gradient.contributions[-1].op, self.run.index).word(need.value)
        labels = {
            "data": name,
            "gradient": _derivative(self.run, need.value, name),
            "slopes": f"∂{_bracketed(name)}/∂{self._name()}",
        }
        return {
            "label": labels[need.role],
            "of": "gradient" if need.role == "gradient" else "data",
            "shape": list(need.tensor.shape),
            "numbers": encode_all(dense(need.tensor), digits),
            "used": need.used,
            "digits": digits,
        }

    def _element(self) -> Json:
        jacobian = self.by_hand.jacobian(self.gradient.contributions[-1])
        products = jacobian.element(self.index).products if jacobian else []
        return {
            "element": list(self.index),
            "transposed": _encoded(transposed(self.gradient.total, self.index)),
            "products": [encode(product.above * product.slope) for product in products],
            "worked": [
                {"rule": formula.rule, "numbers": formula.numbers, "text": text, "picture": []}
                for formula, text in worked_element(self.value, self.by_hand, self.index)
            ],
        }

    def _worked_steps(self) -> list[Json]:
        worked = []
        for op in dict.fromkeys(part.op for part in self.gradient.contributions[-_MAX_LISTED:]):
            # If one step cannot be explained, the quiz must still open.
            with suppress(Exception):
                terms = self.explainer.explain(Step("backward", op, self.run.index))["parts"]
                worked += [{**part, "picture": []} for part in terms if part["value"] == self.value.index]
        return worked

    def _use(self, part: Contribution) -> Json:
        op, path = part.op, path_of(part, self.by_hand, self.index)
        result = op.outputs[0]
        name = Names(op, self.run.index).word(result)
        return {
            "op": op.index,
            "call": _call(part),
            "turn": turn_of(op, self.value),
            "name": name,
            "gradient": _derivative(self.run, result, name),
            "shape": list(result.shape),
            "sent": _encoded(path.sent),
            "above": _encoded(path.above),
            "slope": _encoded(path.slope),
        }


def _call(part: Contribution) -> str:
    return shorten(written(part.op) or " ".join(call_text(part.op).split()), _MAX_CALL_LENGTH)


def _seed(run: Pass, root: Value) -> Json:
    seed = root.gradients.get(run.index)
    return {
        "gradient": _derivative(run, root, _name(root)),
        "shape": list(root.shape),
        "answer": _encoded(number_of(seed.total) if seed and not seed.contributions else None),
    }


def _derivative(run: Pass, value: Value, name: str, index: Index = ()) -> str:
    target = _target(run)
    # After `h *= w` and `h.backward()`, an earlier value is called h too, and ∂h/∂h would read as 1.
    shares_name = target is not None and target is not value and turn_name(target) == turn_name(value)
    of = _name(target) + "_last" * shares_name if target else "L"
    return f"∂{_bracketed(of)}/∂{_bracketed(name)}{list(index) or ''}"


def _name(value: Value) -> str:
    return notation.shorten(turn_name(value))


def _bracketed(name: str) -> str:
    return f"({name})" if has_operator(name, "+-*/@ ") else name


def _encoded(number: float | None) -> Any:
    return None if number is None else encode(number)
