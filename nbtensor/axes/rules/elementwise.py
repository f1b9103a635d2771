"""Ops that leave every element where it is."""

from nbtensor.axes.call import Call, rule
from nbtensor.axes.facts import Follows
from nbtensor.recording import Value
from nbtensor.recording.op_facts import CASTS, DETACHES, TRANSFERS, named, operands

#: Torch tags most such ops as pointwise. These are the ones that it does not, in some release.
_UNTAGGED = """
    absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh clip divide multiply negative subtract fix
    true_divide floor_divide greater greater_equal less less_equal not_equal isclose isfinite isreal rsub
    masked_fill complex polar copy fill special_expit special_logit special_erf special_xlogy
    relu relu6 elu selu celu gelu silu mish softplus softsign softshrink hardshrink tanhshrink hardtanh
    hardsigmoid hardswish leaky_relu rrelu log_sigmoid threshold _threshold heaviside
"""
_LIKE_FIRST = """
    long int short bool byte char cfloat cdouble real imag conj resolve_conj resolve_neg requires_grad
    to_dense log_softmax softmin gumbel_softmax special_softmax special_log_softmax normalize renorm
    cumsum cumprod cummax cummin logcumsumexp tril triu bernoulli poisson local_response_norm _weight_norm
    dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout masked_scatter index_fill
    index_add index_copy index_put index_reduce scatter scatter_add scatter_reduce fill_diagonal zero
"""


@rule(_UNTAGGED)
def pointwise(call: Call) -> None:
    out = call.op.kwargs.get("out")
    read = [value for value in operands(call.op) if value is not out and _is_argument(call, value)]
    call.broadcast(map(call.axes, read), *call.results)


@rule("where")
def where(call: Call) -> None:
    if len(call.op.args) + len(call.op.kwargs) > 1:  # or else it is `nonzero`
        pointwise(call)


def _is_argument(call: Call, value: Value) -> bool:
    """False for the base of a view that the op wrote to."""
    return any(value is given for given in (*call.op.args, *call.op.kwargs.values()))


@rule(CASTS | TRANSFERS | (DETACHES - {"set_data"}) | named(_LIKE_FIRST))
def like_first(call: Call) -> None:
    call.broadcast([call.x], *(axes for axes in call.results if len(axes) == len(call.x)))


@rule("zeros_like ones_like full_like empty_like rand_like randn_like randint_like")
def shaped_like(call: Call) -> None:
    call.found += map(Follows, call.y, call.facts.axes[call.op.inputs[0].index])


@rule("backward_hook broadcast_tensors")
def each_to_its_own(call: Call) -> None:
    for value, result in zip(call.op.inputs, call.results, strict=True):
        call.broadcast([call.axes(value)], result)
    if call.op.name == "broadcast_tensors":
        call.broadcast(call.results)


def for_each(call: Call) -> None:
    """An optimiser's op on lists of tensors: parameters, their gradients and its own state."""
    lists = [given for given in call.op.args if isinstance(given, list | tuple) and given]
    for at, first in enumerate(lists[0] if lists else ()):
        row = [each[at] for each in lists]
        written = [v.next for v in row if isinstance(v, Value) and v.next and v.next.op is call.op]
        inputs, outputs = (
            [v for v in side if isinstance(v, Value) and v.shape == first.shape]
            for side in (row, written or call.op.outputs[at : at + 1])
        )
        call.broadcast(map(call.axes, inputs), *(call.facts.axes[value.index] for value in outputs))


@rule("prelu", layer=True)
def prelu(call: Call) -> None:
    call.others([])
    if len(call.x) > 1:
        call.same([call.x[1], *call.weight(call.argument(1, "weight"))])


@rule("glu")
def glu(call: Call) -> None:
    dim = call.dim(1, default=-1)
    call.others([dim])
    call.found.append(Follows(call.y[dim], call.x[dim]))


@rule("one_hot")
def one_hot(call: Call) -> None:
    call.broadcast([call.x], call.y[:-1])
    call.name(call.y[-1:], "class")


@rule("view_as_real view_as_complex")
def complex_pairs(call: Call) -> None:
    rank = min(len(call.x), len(call.y))
    call.broadcast([call.x[:rank]], call.y[:rank])
