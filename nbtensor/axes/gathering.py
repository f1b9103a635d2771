"""Applies the rules to every op of a recording."""

from collections.abc import Iterator
from contextlib import suppress

from nbtensor.axes.call import LAYERS, Call
from nbtensor.axes.facts import Fact, Facts, Follows, Same
from nbtensor.axes.rules import rule_for
from nbtensor.recording import Op, Recording, Value
from nbtensor.recording.op_facts import UNINITIALISED, base_name, named, operands

_CONSTANTS = UNINITIALISED | named("""
    arange linspace eye zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full
""")
#: After one of these, the same tensor has other axes.
_CHANGE_LAYOUT = named("""
    t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ as_strided_ resize_ resize_as_ set_
""")
#: What a rule raises for a form of call that it does not know. The op then says nothing of its axes.
UNKNOWN_FORM: tuple[type[Exception], ...] = (TypeError, ValueError, LookupError, ArithmeticError)


def gather(recording: Recording) -> Facts:
    facts = Facts()
    for value in recording.values:
        facts.axes.append(facts.new_axes(value.shape))
    met: set[Value] = set()

    def meet(values: list[Value]) -> None:
        for value in values:
            if value not in met:
                met.add(value)
                if links := list(_links(value, facts)):
                    facts.by_op.append((None, links))

    for op in recording.ops:
        meet(op.inputs)
        if op.outputs:
            facts.by_op.append((op, _facts_of(op, facts)))
        meet(op.outputs)
    meet(recording.values)
    return facts


def _facts_of(op: Op, facts: Facts) -> list[Fact]:
    read = [value.index for value in operands(op)]
    stays_shared = facts.shared.issuperset(read) and base_name(op) not in LAYERS
    if stays_shared and (read or op.name in _CONSTANTS):
        facts.shared.update(value.index for value in op.outputs)
        if not facts.weights.isdisjoint(read):
            facts.weights.update(value.index for value in op.outputs)
    if op.kind == "torch" and op.inputs and (rule := rule_for(base_name(op))):
        with suppress(*UNKNOWN_FORM):
            call = Call(op, facts, copies_shared=not stays_shared)
            rule(call)
            return call.found
    return []


def _links(value: Value, facts: Facts) -> Iterator[Fact]:
    """A value has the axes of its tensor's previous state, and a gradient those of its tensor."""
    own, op = facts.axes[value.index], value.op
    owner = value.grad_of or _differentiated(value)
    if value.kind in ("parameter", "buffer") or (owner and owner.index in facts.shared):
        facts.shared.add(value.index)
    if value.kind == "parameter":
        facts.weights.add(value.index)
    if owner and owner.shape == value.shape:
        yield from (Same([a], [b]) for a, b in zip(facts.axes[owner.index], own, strict=True))
    previous = value.previous
    if previous and previous.shape == value.shape and not (op and op.name in _CHANGE_LAYOUT):
        is_updated = op and previous in operands(op) and op.name != "set_data" and "out" not in op.kwargs
        for before, after in zip(facts.axes[previous.index], own, strict=True):
            if value.kind == "parameter" or (is_updated and op and value is not op.outputs[0]):
                yield Same([before], [after])
            else:  # an op's own rule says if positions stay; a tensor filled anew may hold other examples
                yield from (Follows(after, before), Follows(before, after))


def _differentiated(value: Value) -> Value | None:
    """For a result of `autograd.grad`, the input that it belongs to."""
    if not isinstance(value.origin, tuple):
        return None
    pass_index, position = value.origin
    request = value.recording.passes[pass_index].request
    return request.asked[position] if request and request.asked and position < len(request.asked) else None
