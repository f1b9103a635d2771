"""Which tensors from outside the block are drawn once, and how many nodes a picture's leaves add."""

from bisect import bisect_left
from collections import defaultdict

from nbtensor.recording import Op, Recording, Value
from nbtensor.recording.op_facts import is_recomputed
from nbtensor.view.folds.fold import Child, Fold, first_of, last_of

#: So many leaves are drawn for one op. The rest are only counted.
MAX_OF_ONE_OP = 12
#: As in extension/src/viewer/model/picture.ts: past this many users, each has a copy of the leaf.
_MAX_USERS = 6


class Leaves:
    """The first few are `shared`: drawn once, at the top. Any other is drawn in each fold that uses it."""

    def __init__(self, recording: Recording, root: Fold, max_shared: int) -> None:
        # What only one later turn uses, such as its batch, would crowd the top. So would a trainer's records.
        turns: list[Fold | None] = [None] * len(recording.ops)
        is_bookkeeping = [False] * len(recording.ops)
        for fold in root.walk():
            if fold.turn > 1 and turns[fold.first] is None:
                turns[fold.first : fold.last + 1] = [fold] * fold.size
            if fold.bookkeeping:
                is_bookkeeping[fold.first : fold.last + 1] = [True] * fold.size
        users: defaultdict[Value, list[int]] = defaultdict(list)
        for op in recording.ops:
            for value in drawn_for(op):
                if not (value.op or is_bookkeeping[op.index] or _is_local(value, op)):
                    users[value].append(op.index)
        shared = [v for v, ops in users.items() if not turns[ops[0]] or turns[ops[0]] is not turns[ops[-1]]]
        used = {value for op in recording.ops for value in op.inputs}
        shared += [
            value for value in recording.values if value.gradients and not value.op and value not in used
        ]
        #: With the indices of the ops that use each.
        self.shared = {value: users[value] for value in shared[:max_shared]}

    def is_shared(self, value: Value, op: Op) -> bool:
        return value in self.shared and not _is_local(value, op)

    def nodes(self, cards: list[Child]) -> int:
        """How many nodes a picture of these cards has, leaves included."""
        ops = (card for card in cards if isinstance(card, Op))
        count = len(cards) + sum(not self.is_shared(value, op) for op in ops for value in drawn_for(op))
        for users in self.shared.values():
            using = sum(bisect_left(users, first_of(c)) < bisect_left(users, last_of(c) + 1) for c in cards)
            count += using if using > _MAX_USERS else 1
        return count


def drawn_for(op: Op) -> list[Value]:
    """The inputs that get a card of their own beside an op."""
    drawn = {v: None for v in op.inputs if v.op is None or (v.kind != "result" and is_weight_of(v, op))}
    return [*drawn][:MAX_OF_ONE_OP]


def is_weight_of(value: Value, op: Op) -> bool:
    """Whether the op uses this as a weight or a buffer, in a state that an update or a constructor made."""
    if value.kind == "result" or value.op is None:
        return False
    if value.kind == "leaf":
        is_update = bool(value.previous or value.op.inputs)
        return is_update and any(op.inputs[at] is value for at in op.differentiable) and not is_recomputed(op)
    return value.kind in ("parameter", "buffer")


def _is_local(value: Value, op: Op) -> bool:
    """Parameters, their `.grad` and an optimiser's state are drawn inside each call that uses them."""
    if value.grad_of is not None and value.grad_of.kind == "parameter":
        return True
    return op.group is not None and (value.kind in ("parameter", "buffer") or op.group.kind == "optimizer")
