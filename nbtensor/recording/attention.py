"""Finds attention that is written out by hand: a product, a softmax of it, and a product with that."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from nbtensor.recording.graph import Op, Value
from nbtensor.recording.index import index_of
from nbtensor.recording.op_facts import CASTS, MOVES, argument, base_name, named
from nbtensor.recording.timeline import Recording

_PRODUCTS = named("matmul linalg_matmul mm bmm baddbmm einsum")
_TRANSPOSES = named("T mT t transpose permute swapaxes")
#: What may come between a product and the softmax: scaling, masks, caps, dropout, and regrouping of heads.
_BETWEEN = CASTS | named("""
    mul div true_divide add sub masked_fill where tanh clamp max maximum nan_to_num dropout setitem
    view reshape flatten unflatten
""")
#: How many of those ops may. The limit keeps the search linear in the number of ops.
_MOST_BETWEEN = 12


@dataclass(frozen=True, slots=True)
class WrittenAttention:
    """`query` and `key` are axes of the softmax's result."""

    query: int
    key: int
    #: Those of the queries and the values whose last axis is known to be a head's features.
    with_features: list[Value]


def written_attention(recording: Recording) -> dict[Op, WrittenAttention]:
    """By softmax op. Get it with `recording.cached`."""
    softmaxes = (op for op in recording.ops if op.name == "softmax" and op.kind == "torch" and op.outputs)
    return {op: found for op in softmaxes if op.inputs and (found := _attention_at(op))}


def einsum_subscripts(op: Op) -> tuple[list[list[str]], list[str]] | None:
    """A letter for each axis of each input, and of the result. Those under "..." get digits."""
    if not (op.args and isinstance(op.args[0], str)):
        return None

    def letters(term: str, value: Value) -> list[str]:
        before, _, after = term.partition("...")
        hidden = len(value.shape) - len(before) - len(after)
        return [*before, *map(str, reversed(range(hidden))), *after]

    given, arrow, result = op.args[0].replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    return list(map(letters, given.split(","), op.inputs)), letters(result, op.outputs[0])


def _attention_at(softmax: Op) -> WrittenAttention | None:
    weights, dim = softmax.outputs[0], argument(softmax, 1, "dim")
    rank, users = len(weights.shape), index_of(weights.recording).users
    if rank < 2 or not isinstance(dim, int):
        return None
    before = _products(softmax.inputs[0], lambda value: [value.op] if value.op else [], lambda op: op.inputs)
    product = next(filter(_compares_activations, before), None)
    mixing = next(_products(weights, users.__getitem__, lambda op: op.outputs), None)
    if product is None or mixing is None:
        return None
    pair, key = _compared_axes(product), dim % rank - rank
    if len(pair) != 2 or key not in pair or min(pair) < -rank:
        return None
    if any(weights.shape[axis] != product.outputs[0].shape[axis] for axis in pair):
        return None
    with_features = [
        op.inputs[at]
        for op, at in ((product, -2), (mixing, -1))
        if len(op.inputs) > 1 and _ends_in_features(op, at, key)
    ]
    return WrittenAttention(rank + sum(pair) - key, rank + key, with_features)


def _ends_in_features(product: Op, operand: int, key: int) -> bool:
    """For the first operand of the scores, which is summed over them, or the second of the mixing."""
    if product.name != "einsum":
        return operand == -2 or (key == -1 and len(product.inputs[-1].shape) > 1)
    terms, result = einsum_subscripts(product) or ([], [])
    if len(terms) != 2 or not terms[operand]:
        return False
    last = terms[operand][-1]
    return last not in result if operand == -2 else last not in terms[0]


def _products(
    start: Value, ops_at: Callable[[Value], list[Op]], beyond: Callable[[Op], Iterable[Value]]
) -> Iterator[Op]:
    """The products that the scores come from, or that the weights go to, nearest first."""
    queue = [start]
    for value in queue:
        for op in ops_at(value)[:_MOST_BETWEEN]:
            if op.kind == "torch" and op.name in _PRODUCTS and op.outputs:
                yield op
            elif base_name(op) in _BETWEEN:
                whole = (v for v in beyond(op) if v.shape.numel() == start.shape.numel() and v not in queue)
                queue += list(whole)[: _MOST_BETWEEN - len(queue)]


def _compares_activations(product: Op) -> bool:
    """False for a linear layer that is written as a product, as in a classifier or a router."""
    if len(product.inputs) < 2:
        return False
    left, right = (_moves_before(value) for value in product.inputs[-2:])
    if "parameter" in (left[-1].kind, right[-1].kind) and len(right[0].shape) < 3:
        return False
    is_transposed = any(value.op and value.op.name in _TRANSPOSES for value in right)
    return is_transposed or product.name == "einsum" or len(right[0].shape) > 2


def _moves_before(value: Value) -> list[Value]:
    chain = [value]
    while (op := chain[-1].op) and op.name in MOVES and op.inputs and len(chain) < _MOST_BETWEEN:
        chain.append(op.inputs[0])
    return chain


def _compared_axes(product: Op) -> list[int]:
    """The result's axes that come from only one operand, counted from the right."""
    if product.name != "einsum":
        return [-2, -1] if min(len(value.shape) for value in product.inputs[-2:]) > 1 else []
    if not (subscripts := einsum_subscripts(product)) or len(subscripts[0]) != 2:
        return []
    (left, right), result = subscripts
    # With grouped queries, one side has an axis of heads to itself too, which comes before its tokens.
    sides = [[at for at, c in enumerate(result) if c not in other] for other in (right, left)]
    return [side[-1] - len(result) for side in sides if side]
