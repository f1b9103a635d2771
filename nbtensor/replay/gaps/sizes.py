"""Whether the program read a tensor's size into Python, which the tape does not see, and gave it to an op."""

import ast

from nbtensor.recording import Op, Recording, Value
from nbtensor.recording.index import index_of
from nbtensor.replay.errors import describe_line
from nbtensor.replay.gaps.code import Code, called_name, first_operand
from nbtensor.replay.gaps.escapes import Escapes, python_numbers
from nbtensor.replay.gaps.flow import Flow


def size_reads(code: Code) -> list[ast.AST]:
    return [
        node
        for node in code.nodes
        if called_name(node) in ("len", "size", "numel", "nelement")
        or (isinstance(node, ast.Attribute) and node.attr == "shape")
    ]


class Sizes:
    def __init__(self, recording: Recording, code: Code, flow: Flow, escapes: Escapes) -> None:
        self._recording, self._code, self._flow, self._escapes = recording, code, flow, escapes
        self._reads = [node for node in size_reads(code) if node in flow.reaches and code.is_taped(node)]
        self._positions = index_of(recording).steps("forward")
        #: By a number, the last op that was given it although its expression does not spell it out.
        self._takers = {number: op for op in self._positions for number in self._unwritten_integers(op)}

    def way_back(self, value: Value, shape: tuple[int, ...]) -> str | None:
        """Where the size that a result had may have affected the ops, in words. None if it surely did not."""
        assert value.op is not None
        code, made = self._code, self._positions.get(value.op, 0)
        for read in self._reads:
            position, place = self._flow.reaches[read]
            if position > made and self._may_be(first_operand(read), value):
                return code.describe(place)
        # Torch's own Python code reads sizes too, and its source is not on the tape.
        changed = {old for old, new in zip(value.shape, shape, strict=False) if old != new}
        for op in filter(None, map(self._takers.get, changed | {value.shape.numel()})):
            if self._positions[op] > made:
                return describe_line(op.source)
        return self._escapes.unread_way_back(made) if code.find(value.op.source) is None else None

    def _may_be(self, operand: ast.expr | None, value: Value) -> bool:
        """False only for an expression that is known to give another tensor."""
        assert value.op is not None
        if operand in self._code.sites:
            return self._code.find(value.op.source) is operand
        if not isinstance(operand, ast.Name) or operand.id not in self._recording.names:
            return True
        # A variable that is bound once, and not as a parameter or by a loop, holds the value of that name.
        bindings = self._code.bindings_of(operand)
        holders = [n for binding in bindings for n in self._code.around(binding)]
        is_reused = len(bindings) > 1 or any(
            isinstance(node, ast.arg | ast.For | ast.While) for node in holders
        )
        first = index_of(self._recording).first_states
        return (
            is_reused or first[self._recording.names[operand.id]] is first[value] or value.name == operand.id
        )

    def _unwritten_integers(self, op: Op) -> list[int]:
        node = self._code.find(op.source)
        # Where the user's expression is the op itself, the flow has its arguments.
        if not isinstance(node, ast.Call) or called_name(node) == op.name or op.kind != "torch":
            return []
        written = {child.value for child in ast.walk(node) if isinstance(child, ast.Constant)}
        numbers = python_numbers((op.args, [item for key, item in op.kwargs.items() if "dim" not in key]))
        return [
            number for number in numbers if isinstance(number, int) and number > 1 and number not in written
        ]
