"""Words that tell one use of a value from its others, in a loop too."""

import re

from nbtensor.recording import Op, Value
from nbtensor.recording.index import index_of
from nbtensor.recording.turns import turn_name

#: How many ops may lie between a use and the variable that its line assigns.
_MAX_HOPS = 8


def written(op: Op) -> str:
    """The user's expression with each input's turn, as in `h₁ @ W`. Empty if there is none of its own."""
    # Inside torch's own modules, the user's nearest expression is the call of the whole module.
    expression = " ".join(op.source.expression.split()) if op.source and not op.module else ""
    turns = {value.name: turn_name(value) for value in op.inputs}
    return re.sub(r"(?<![\w.])\w+", lambda word: turns.get(word[0], word[0]), expression)


def turn_of(op: Op, value: Value) -> str:
    """Such as " in turn 2 (for h₂)", if the same code used the value more than once."""
    users = index_of(value.recording).users
    site = op.name, op.module, op.source, op.callers
    same = [user for user in users[value] if (user.name, user.module, user.source, user.callers) == site]
    if len(same) < 2 or op not in same:
        return ""
    turn, result = f" in turn {same.index(op) + 1:,}", op.outputs[0]
    for _ in range(_MAX_HOPS):
        if result.name.isidentifier():
            return f"{turn} (for {turn_name(result)})" if turn_name(result) != result.name else turn
        if len(users[result]) != 1 or not users[result][0].outputs:
            break
        result = users[result][0].outputs[0]
    return turn
