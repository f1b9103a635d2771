"""Tells values with one name apart by their turn: h₀, h₁, h₂ in a loop that assigns to `h`."""

from collections import Counter, defaultdict

from nbtensor.common.words import has_operator
from nbtensor.recording.graph import Group, Value
from nbtensor.recording.op_facts import enclosing
from nbtensor.recording.timeline import Recording

SUBSCRIPTS = "₀₁₂₃₄₅₆₇₈₉"
_AS_SUBSCRIPTS = str.maketrans("0123456789", SUBSCRIPTS)


def turn_name(value: Value) -> str:
    """The value's name, with a subscript if that is needed to tell it from others."""
    return value.recording.cached(_turn_names).get(value, value.name)


def by_turn_name(recording: Recording, name: str) -> Value | None:
    """The newest value that has this name with its subscript."""
    if not name.endswith(tuple(SUBSCRIPTS)):
        return None
    return next((v for v, own in reversed(recording.cached(_turn_names).items()) if own == name), None)


def _turn_names(recording: Recording) -> dict[Value, str]:
    by_name = defaultdict(list)
    for value in recording.values:
        # A parameter is one tensor throughout, and a name such as `add(…)` is not the user's.
        if value.previous is None and value.kind not in ("parameter", "buffer") and "…" not in value.name:
            by_name[value.name].append(value)
    found = {}
    for name, values in by_name.items():
        if len(values) > 1 and len(numbered := _to_number(values)) > 1:
            # A loop's turns count from 1, as its boxes do. What the loop starts from is 0.
            start = 1 if _maker(numbered[0]) in map(_maker, numbered[1:]) else 0
            stem = name if name.isidentifier() or _is_one_term(name) else f"({name})"
            for turn, value in enumerate(numbered, start):
                state: Value | None = value
                while state is not None and state.name == name:  # writes in place stay in the same turn
                    found[state], state = stem + str(turn).translate(_AS_SUBSCRIPTS), state.next
    return found


def _to_number(values: list[Value]) -> list[Value]:
    """Inside a model, only a loop's values are numbered. Its layers' are told apart by their boxes."""
    calls = [_model_call(value) for value in values]
    made = Counter((call, _maker(value)) for call, value in zip(calls, values, strict=True) if call)
    has_loop = any(count > 1 for count in made.values())
    return [value for call, value in zip(calls, values, strict=True) if has_loop or not call]


def _model_call(value: Value) -> Group | None:
    """The outermost call of a module that made the value, unless it also returned it."""
    calls = [group for group in enclosing(value.op) if group.kind == "module"] if value.op else []
    return calls[-1] if calls and value not in calls[-1].outputs else None


def _maker(value: Value) -> object:
    """Equal for values that the same code made. All tensors from outside count as made alike."""
    op = value.op
    return op and (op.name, op.module, op.source, op.callers)


def _is_one_term(expression: str) -> bool:
    """Whether a subscript would be read as the whole expression's, as that of `x[t]` or `f(x)` is."""
    return expression.endswith((")", "]")) and not has_operator(expression, "+-*/@%&|^<>=~ ")
