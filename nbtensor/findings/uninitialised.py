"""An op that computes with memory to which nothing has written, as that of `torch.empty`."""

from collections.abc import Iterator

from nbtensor.common.nests import leaves
from nbtensor.findings import words
from nbtensor.findings.context import Context
from nbtensor.findings.finding import Finding, follow, with_ops
from nbtensor.recording import Op, Value
from nbtensor.recording.op_facts import DETACHES, MOVES, VIEWS, base_name, named, operands

#: Ops that pass elements on without computing with them.
_COPIES = VIEWS | MOVES | DETACHES | named("cat concat stack copy setitem deepcopy repeat pad roll flip")
#: Ops that use only some elements, which may be the written ones.
_SELECTIONS = named("""
    where masked_fill masked_select masked_scatter gather index_select take take_along_dim embedding scatter
    index_copy index_fill index_put tril triu diag trace
""")
#: In place, these read what they write to. Any other op in place, such as `normal_`, may just overwrite it.
_UPDATES = named("""
    add sub mul div pow neg abs exp log sqrt clamp relu sigmoid tanh lerp addcmul addcdiv addmm addmv addbmm
    baddbmm cumsum index_add scatter_add
""")


def uninitialised(context: Context) -> Iterator[Finding]:
    """An op computes with elements that nothing has written, so its result differs from run to run.

    Filling such a tensor is healthy, and so is viewing or copying it, or picking out its written part. A
    custom function may be given one to fill. Only the first op is reported, since the rest may follow.
    """
    for op in context.recording.ops:
        if op.kind != "torch" or not op.outputs or not any(value.uninitialised for value in op.inputs):
            continue
        if given := next((value for value in _computed_with(op) if value.uninitialised), None):
            share = words.elements(given.uninitialised, given.shape.numel())
            message = (
                f"{words.call(op)} computes with {words.name(given)}, which is uninitialised{share}, "
                "so its result depends on whatever that memory held before."
            )
            fix = "Write to every element first, or make the tensor with `torch.zeros`."
            path = with_ops([given, *follow(op.outputs[0], context.toward_loss)])
            yield context.finding("uninitialised", op, message, fix, path)
            return


def _computed_with(op: Op) -> list[Value]:
    name = base_name(op).removeprefix("_foreach_")
    if name in _COPIES or name in _SELECTIONS:
        return []
    # Not `op.inputs`, which also has `out=` and the base of a view that the op writes to.
    keywords = {key: item for key, item in op.kwargs.items() if key != "out"}
    read = set(leaves((op.args, keywords), Value))
    if op.kwargs.get("beta") == 0:  # `addmm` and its kin then ignore their first argument
        read.discard(op.inputs[0])
    if name not in _UPDATES:
        read.difference_update(result.previous for result in op.outputs)
    return [value for value in operands(op) if value in read]
