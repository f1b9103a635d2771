"""How much work an answer is, estimated from sizes alone.

A saved copy stops at so much work, not at a deadline, so that a busy machine saves the same as an idle one.
A unit is about a millisecond on one core of a server.
"""

import math
from collections.abc import Iterable

from torch import Tensor

from nbtensor.explain.attention_weights import count_weights
from nbtensor.recording import Recording, Value
from nbtensor.recording.op_facts import float_results
from nbtensor.view.schema import Json

#: An answer about one op or tensor may take several times its memory, so a larger one is never worked out.
_MAX_ELEMENTS = 4_000_000
#: By kind of request: the work of any answer, and the work for each million elements that it reads.
_ABOUT_ONE = {"account": (1.5, 15), "dependencies": (0.5, 15), "tensor": (3.0, 25)}
#: By kind of request, or of measure: the work for each thousand ops of the tape, and for each million
#: elements on it.
_ABOUT_ALL = {
    "findings": (45, 3),
    "parameters": (10, 1),
    "scene": (12, 1),
    "gradient": (25, 0.3),
    "saved": (2, 0),
    "time": (1, 0),
}


def work_of(recording: Recording, kind: str, request: Json) -> float:
    kind = request["by"] if kind == "measure" else kind
    if kind in _ABOUT_ALL:
        per_op, per_element = _ABOUT_ALL[kind]
        return 4 + per_op * len(recording.ops) / 1e3 + per_element * recording.cached(_all_elements) / 1e6
    if kind == "jacobian":  # the rule is applied twice for each row
        rows = sum(value.shape.numel() for value in float_results(recording.ops[request["op"]]))
        return 2 + 0.3 * rows
    if kind == "tensor" and request["of"] == "attention":
        attention = recording.values[request["value"]].op
        elements = 2 * count_weights(attention) if attention else 0
    elif kind == "tensor":
        elements = _elements([recording.values[request["value"]]])
    else:
        op = recording.ops[request["op"]]
        elements = _elements({*op.inputs, *op.outputs})
    fixed, per_element = _ABOUT_ONE[kind]
    return fixed + per_element * elements / 1e6 if elements <= _MAX_ELEMENTS else math.inf


def _all_elements(recording: Recording) -> int:
    return sum(value.shape.numel() for value in recording.values if isinstance(value.kept, Tensor))


def _elements(values: Iterable[Value]) -> int:
    return sum(value.shape.numel() for value in values if _has_numbers(value))


def _has_numbers(value: Value) -> bool:
    newest = value.gradients[max(value.gradients)].kept if value.gradients else None
    return isinstance(value.kept, Tensor) or isinstance(newest, Tensor)
