"""Answers to what the viewer asks for beyond its scene. A request is data, and is never run as code."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from nbtensor.axes import meaning_of
from nbtensor.common.elements import add
from nbtensor.common.stats import Kept
from nbtensor.recording import Recording, Step
from nbtensor.recording.graph import is_uninitialised, uninitialised_text
from nbtensor.view import findings
from nbtensor.view.attention import weights_at
from nbtensor.view.detail import detail
from nbtensor.view.explanations import Explainer
from nbtensor.view.measures import measure
from nbtensor.view.parameters import parameters
from nbtensor.view.scene import build_scene
from nbtensor.view.schema import Explanation, Json
from nbtensor.view.search import search


def step_for(recording: Recording, request: Json) -> Step:
    return Step(request["phase"], recording.ops[request["op"]], request["pass"])


def kept_for(recording: Recording, request: Json) -> Kept:
    value = recording.values[request["value"]]
    match request["of"]:
        case "data":
            return value.kept
        case "tangent":
            return value.tangent
        case "gradient":
            gradient = value.gradients[request["pass"]]
            if request.get("arrived") is None:
                return gradient.kept
            return reduce(add, (part.kept for part in gradient.contributions[: request["arrived"]]))
    raise ValueError(f"a value has no {request['of']!r}")


def tensor_for(recording: Recording, request: Json, digits: int | None = None) -> Json:
    value, of = recording.values[request["value"]], request["of"]
    if of == "data" and is_uninitialised(value):
        return {"missing": uninitialised_text(value)}
    kept: Kept
    if of == "attention" and value.op:
        kept, meaning = weights_at(recording, value.op)
    else:
        kept, meaning = kept_for(recording, request), meaning_of(value)
    layout = request.get("layout", "usual")
    return detail(
        kept,
        meaning,
        None if layout == "usual" else layout,
        around=request.get("around"),
        first_tile=request.get("firstTile") or 0,
        derivative_of=value.kept if of in ("gradient", "tangent") else None,
        digits=digits,
    )


def _account(recording: Recording, request: Json, explainer: Explainer) -> Explanation:
    return replace(explainer, all_numbers=bool(request.get("numbers"))).explain(step_for(recording, request))


#: `Requests` in extension/src/viewer/model/host.ts gives the fields of each request and its answer.
ANSWERS: dict[str, Callable[[Recording, Json, Explainer], Mapping[str, Any]]] = {
    "scene": lambda recording, request, explainer: build_scene(
        recording, opened=set(request["open"]), explainer=explainer
    ),
    "tensor": lambda recording, request, _: tensor_for(recording, request),
    "account": _account,
    "dependencies": lambda recording, request, explainer: explainer.dependencies(
        recording.ops[request["op"]]
    ),
    "jacobian": lambda recording, request, explainer: explainer.jacobian(
        step_for(recording, request), request["part"]
    ),
    "findings": lambda recording, *_: findings.report(recording),
    "parameters": lambda recording, *_: parameters(recording),
    "search": lambda recording, request, _: search(recording, request["text"], request.get("start", 0)),
    "measure": lambda recording, request, _: measure(recording, request),
}


def answer(recording: Recording, kind: str, request: Json, explainer: Explainer | None = None) -> Any:
    if kind not in ANSWERS:
        raise ValueError(f"unknown request {kind!r}")
    return ANSWERS[kind](recording, request, explainer or Explainer())
