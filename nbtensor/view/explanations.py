"""What the Chain rule tab says of a step. `extension/src/viewer/model/explanation.ts` has the fields."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from nbtensor.common.elements import readable
from nbtensor.explain.dependencies import dependencies
from nbtensor.explain.edits import remarks_on_edits
from nbtensor.explain.explain import explain
from nbtensor.explain.explanation import NO_JACOBIAN, Explanation, Panel, Picture, Sum, Term
from nbtensor.explain.formula import Formula, equations
from nbtensor.explain.names import Names
from nbtensor.explain.notation import significant_digits
from nbtensor.explain.tangents import explain_tangent
from nbtensor.recording import Op, Recording, Step, Value
from nbtensor.recording.graph import is_uninitialised, uninitialised_text
from nbtensor.recording.lookup import shows_axis_names
from nbtensor.view import schema
from nbtensor.view.labels import call_text
from nbtensor.view.panels import as_panel
from nbtensor.view.preview import listed, nonfinite_counts
from nbtensor.view.schema import Json

#: A scene explains every step if its tape is this small, and then until they fill so many bytes.
_MAX_STEPS, _MAX_ELEMENTS, _MAX_BYTES = 160, 100_000, 48_000
#: The picture does not wait for the explanation of a larger op.
_MAX_OPENING_ELEMENTS = 1_000_000
#: Naming the axes takes about 0.1 ms for each op.
_MAX_NAMED_OPS = 1000
#: A rule's arithmetic can take several times an op's memory, which merely looking at a tape must not risk.
_MAX_OP_ELEMENTS = 50_000_000
#: `cat` may have thousands of arguments.
_MAX_PARTS, _MAX_INPUTS, _MAX_ITEMS = 12, 4, 15
_HUES = {"upstream": "gradient", "local": "data", "result": "gradient"}
_TANGENT_HUES = {"upstream": "tangent", "local": "data", "result": "tangent"}


def step_key(step: Step) -> str:
    """Its key among a scene's explanations."""
    return f"{step.phase}{'' if step.pass_index is None else step.pass_index} {step.op.index}"


def is_quick_to_name(recording: Recording) -> bool:
    """Whether a scene can wait for the names of the tape's axes. If not, they come with requests."""
    is_wanted = bool(recording.declarations)
    return is_wanted or len(recording.ops) <= _MAX_NAMED_OPS or not shows_axis_names(recording)


def default_steps(recording: Recording, position: int | None = None) -> list[Step]:
    """The steps to explain ahead: the one that a viewer opens after and, on a small tape, all the others."""
    opening = recording.steps[:position][-1:] if is_quick_to_name(recording) else []
    if len(recording.steps) <= _MAX_STEPS and _elements(recording.values) <= _MAX_ELEMENTS:
        return list(dict.fromkeys([*opening, *reversed(recording.steps)]))
    return [
        step for step in opening if _elements({*step.op.inputs, *step.op.outputs}) <= _MAX_OPENING_ELEMENTS
    ]


@dataclass(frozen=True)
class Explainer:
    """Explains steps to so many `digits`. This layer runs no op again, so its caller supplies `jacobians`."""

    digits: int = 3
    jacobians: Callable[[Op], Mapping[int, Tensor]] | None = None
    #: Whether a picture has the number of each cell, however many there are.
    all_numbers: bool = False

    def by_key(self, steps: Iterable[Step]) -> dict[str, schema.Explanation]:
        """As a scene holds them: those of the first steps, up to so many bytes."""
        found, bytes_left = {}, _MAX_BYTES
        for step in steps:
            # The graph must still be drawn. The viewer will ask for this step, and show the error.
            with suppress(Exception):
                explanation = self.explain(step)
                bytes_left -= len(json.dumps(explanation))
                if bytes_left < 0:
                    break
                found[step_key(step)] = explanation
        return found

    def explain(self, step: Step) -> schema.Explanation:
        op = step.op
        if _elements({*op.inputs, *op.outputs}) > _MAX_OP_ELEMENTS:
            note = (
                f"This {op.name} is too large to work through here. Use tape.explain(tape.ops[{op.index}])."
            )
            return {"parts": [], "note": note, "saved": Explanation(op, None, [], []).saved_text}
        with significant_digits(self.digits):
            match step.phase, step.pass_index:
                case "backward", int(pass_index):
                    return self._backward(op, pass_index)
                case "tangent", _:
                    return self._tangent(op)
            return self._forward(op)

    def dependencies(self, op: Op) -> Json:
        """By input, the elements of it that each element of the op's first result depends on."""
        if len(op.inputs) > _MAX_PARTS:
            return {}
        found = dependencies(op)
        if self.jacobians and not op.differentiable <= found.keys():
            found = dependencies(op, jacobians=self.jacobians(op))
        merged: dict[Value, Tensor] = {}
        for position, marks in found.items():
            merged[op.inputs[position]] = marks | merged.get(op.inputs[position], marks)
        return {
            str(value.index): [row.nonzero().flatten().tolist() for row in marks.cpu()]
            for value, marks in merged.items()
        }

    def jacobian(self, step: Step, part: int) -> Json:
        """One of a backward step's terms as a product with its Jacobian, and each element's own sum."""
        assert step.pass_index is not None
        term = explain(step.op, step.pass_index, self.jacobians, most=part + 1).terms[part]
        if not (found := term.find_jacobian and term.find_jacobian()):
            return {"missing": NO_JACOBIAN}

        def panel(label: str, role: str, matrix: Tensor) -> Json:
            preview = listed(readable(matrix).cpu(), self.digits) | nonfinite_counts(matrix)
            return {"label": label, "of": _HUES[role], "shape": list(matrix.shape), "glance": preview}

        with significant_digits(self.digits):
            elements = [found.element(index) for index in np.ndindex(term.input.shape)]
        return {
            "picture": [
                panel("from above", "upstream", found.above),
                "@",
                panel("Jacobian", "local", found.matrix),
                "=",
                panel("passed on", "result", found.grad.reshape(1, -1)),
            ],
            "rule": found.rule,
            "text": found.text,
            "elements": [_formula(element.formula) for element in elements],
        }

    def _backward(self, op: Op, pass_index: int) -> schema.Explanation:
        # Until its last contribution arrives, a sum would show numbers that the timeline has not reached.
        explanation = explain(op, pass_index, self.jacobians, most=_MAX_PARTS, all_sums=False)
        parts: list[Term | Sum] = [*explanation.terms, *explanation.sums]
        return {
            "parts": [self._part(part, op) for part in parts],
            "note": explanation.note,
            "saved": explanation.saved_text,
            "latex": equations([part.formula for part in parts]),
        }

    def _part(self, part: Term | Sum, op: Op) -> Json:
        value = part.input if isinstance(part, Term) else part.value
        value_of: dict[Panel | str, Value] = {}
        if isinstance(part, Term):
            above = [item for item in part.picture if isinstance(item, Panel) and item.label == "from above"]
            value_of = {part.picture[-1]: value} | dict.fromkeys(
                above * (len(op.outputs) == 1), op.outputs[0]
            )
        name = Names(op, pass_index=-1).word(value)
        return {
            "title": f"To {name}" if isinstance(part, Term) else f"Sum for {name}",
            "value": value.index,
            "text": part.text,
            **_formula(part.formula),
            "picture": self._picture(part.picture, _HUES, value_of),
            **({"hasJacobian": True} if isinstance(part, Term) and part.find_jacobian else {}),
        }

    def _tangent(self, op: Op) -> schema.Explanation:
        tangent = explain_tangent(op)
        if tangent is None:
            return {"parts": [], "note": f"No tangent went through {op.name}."}
        picture = self._picture(tangent.picture, _TANGENT_HUES, {})
        part = {"text": tangent.text, **_formula(tangent.formula), "picture": picture}
        return {"parts": [part], "latex": equations([tangent.formula])}

    def _forward(self, op: Op) -> schema.Explanation:
        """What the op made and saved, and the rule that a pass will use, without that pass's numbers."""
        if not op.outputs:
            return {"parts": [], "note": f"{op.name} {'failed' if op.error else 'returned no tensor'}."}
        names, result = Names(op, pass_index=-1), op.outputs[0]
        shown = [*list(dict.fromkeys(op.inputs))[:_MAX_INPUTS], result]
        panels: dict[Panel | str, Value] = {
            Panel(names.word(value), value.data, "local"): value for value in shown
        }
        *inputs, made = panels
        picture = self._picture((*inputs, "→", made) if inputs else (made,), _HUES, panels)
        passes = [index for output in op.outputs for index in output.gradients]
        explanation = (
            explain(op, min(passes), most=_MAX_INPUTS, all_sums=False)
            if passes
            else Explanation(op, None, [], [])
        )
        return {
            "parts": [{"call": call_text(op), "picture": picture}],
            "ahead": [_formula(term.formula) | {"numbers": ""} for term in explanation.terms],
            "note": " ".join(remarks_on_edits(names)) or ("" if explanation.terms else _why_no_rule(op)),
            "saved": explanation.saved_text,
        }

    def _picture(
        self, picture: Picture, hues: Mapping[str, str], value_of: Mapping[Panel | str, Value]
    ) -> list[Json | str]:
        """Empty if it would show only scalars, which the formula has."""
        tensors = [item.tensor for item in picture if isinstance(item, Panel)]
        if all(tensor is None or tensor.numel() == 1 for tensor in tensors):
            return []
        if len(picture) > _MAX_ITEMS:
            picture = (*picture[: _MAX_ITEMS - 3], "…", *picture[-2:])

        def panel(item: Panel) -> Json:
            found = as_panel(
                item.tensor, digits=self.digits, crop="⊙" in picture, all_numbers=self.all_numbers
            )
            value = value_of.get(item)
            if value is not None and found["shape"] == list(value.shape):
                found["value"] = value.index
            if value is not None and item.role == "local" and is_uninitialised(value):
                found["glance"] = {"missing": uninitialised_text(value)}
            return {"label": item.label, "of": hues[item.role], **found}

        return [item if isinstance(item, str) else panel(item) for item in picture]


def _elements(values: Iterable[Value]) -> int:
    return sum(value.shape.numel() for value in values)


def _formula(formula: Formula) -> Json:
    return {"rule": formula.rule, "numbers": formula.numbers, "where": list(formula.where)}


def _why_no_rule(op: Op) -> str:
    if not op.inputs:
        return f"{op.name} has no tensor for an input, so the chain rule ends here."
    if not op.differentiable:
        return f"No gradient can go back through this {op.name}."
    return f"No backward pass has gone through this {op.name}."
