"""Matrix products, linear layers and attention."""

from collections.abc import Sequence

from nbtensor.axes.call import Call, rule
from nbtensor.axes.facts import Axis, Claim
from nbtensor.recording.attention import einsum_subscripts, written_attention

#: The keywords of a product's operands. If there are three, the first is added to the product.
_OPERANDS = {
    **dict.fromkeys(["matmul", "linalg_matmul"], "input other"),
    **dict.fromkeys(["mm", "bmm"], "input mat2"),
    "mv": "input vec",
    "dot": "input tensor",
    "vdot": "input other",
    "addmm": "input mat1 mat2",
    "addmv": "input mat vec",
    "baddbmm": "input batch1 batch2",
}


@rule(_OPERANDS, layer=True)
def matmul(call: Call) -> None:
    keywords = _OPERANDS[call.op.name.removesuffix("_")].split()
    *added, a, b = (call.argument(at, keyword) for at, keyword in enumerate(keywords))
    is_layer = call.is_weight(b) and len(b.shape) == 2
    left, right = call.axes(a), call.weight(b, output=1) if is_layer else call.axes(b)
    rows, columns = ["row"] * (len(left) > 1), ["column"] * (len(right) > 1)
    stacked = [str(at) for at in range(2 - max(len(left), len(right)), 0)]
    result = [*stacked, *rows, *columns]

    def last(keys: list[str], axes: Sequence[Axis]) -> tuple[Sequence[Axis], list[str]]:
        return axes, keys[len(keys) - len(axes) :]

    operands = [last([*stacked, *rows, "inner"], left), last([*stacked, "inner", *columns], right)]
    call.subscripts(operands + [last(result, call.axes(value)) for value in added], result)
    if is_layer:
        call.name(right, "feature")
        call.guess("rows", () if call.is_weight(a) else left[:-1])
    elif call.is_weight(a) and len(left) == 2:
        call.name(left, "feature")


@rule("linear", layer=True)
def linear(call: Call) -> None:
    weight, bias = call.weight(call.argument(1, "weight"), 0), call.weight(call.argument(2, "bias"), 0)
    call.same([call.x[-1], weight[-1]])
    call.broadcast([[*call.x[:-1], *weight[:-1]], bias], call.y)
    call.name(weight, "feature")
    call.guess("rows", () if call.is_weight(call.op.inputs[0]) else call.x[:-1])


@rule("bilinear", layer=True)
def bilinear(call: Call) -> None:
    other, weight = call.axes(call.argument(1, "input2")), call.weight(call.argument(2, "weight"), 0)
    call.broadcast([[call.x[-1], other[-1]], weight[1:]])
    call.broadcast([call.x[:-1], other[:-1]], call.y[:-1])
    call.same([weight[0], *call.weight(call.argument(3, "bias"), 0)], call.y[-1:])
    call.name(weight, "feature")
    call.guess("rows", call.x[:-1])


@rule("outer ger")
def outer(call: Call) -> None:
    call.broadcast([[call.x[0], call.axes(call.argument(1, "vec2"))[0]]], call.y)


@rule("cdist")
def cdist(call: Call) -> None:
    left, right = (call.axes(value) for value in call.op.inputs[:2])
    call.same([left[-1], right[-1]])
    call.broadcast([left[:-2], right[:-2]], call.y[:-2])
    call.broadcast([[left[-2], right[-2]]], call.y[-2:])


@rule("einsum", layer=True)
def einsum(call: Call) -> None:
    if not (subscripts := einsum_subscripts(call.op)):
        return
    terms, result = subscripts
    operands = list(zip(map(call.axes, call.op.inputs), terms, strict=True))
    call.subscripts(operands, result)
    for axes, letters in operands:
        if letters in (list("bchw"), list("nchw")):
            call.name(axes, "batch", "channel", "height", "width")
        # In "ab,bc" the letters are only the alphabet.
        elif letters[:1] == ["b"] and "b" in result and "a" not in call.op.args[0]:
            call.guess("rows", axes[:1])


def _attention(call: Call, leading: Sequence[Axis], *tokens: Axis) -> None:
    call.found += (
        Claim(axis, "token", leading[0] if leading else None, len(leading) == 1) for axis in tokens
    )
    call.guess("attention", leading)


@rule("softmax")
def softmax(call: Call) -> None:
    call.others([])
    if found := call.op.outputs[0].recording.cached(written_attention).get(call.op):
        tokens = call.y[found.query], call.y[found.key]
        _attention(call, [axis for axis in call.y if axis not in tokens], *tokens)
        for value in found.with_features:
            call.name(call.facts.axes[value.index][-1:], "feature")


@rule("scaled_dot_product_attention", layer=True)
def scaled_dot_product_attention(call: Call) -> None:
    keywords = ("query", "key", "value", "attn_mask")
    query, key, value, mask = (call.axes(call.argument(at, word)) for at, word in enumerate(keywords))
    leading = [query[:-2], key[:-2], value[:-2], mask[:-2]]
    if call.op.kwargs.get("enable_gqa"):
        for at in (1, 2):
            if call.sizes[leading[at][-1]] != call.sizes[query[-3]]:
                call.name(leading[at][-1:], "head")
                leading[at] = [*leading[at][:-1], query[-3]]
    call.broadcast(leading, call.y[:-2])
    call.same([query[-2], *mask[-2:-1]], [call.y[-2]])
    call.same([key[-2], value[-2], *mask[-1:]])
    call.same([query[-1], key[-1]])
    call.same([value[-1]], [call.y[-1]])
    call.name([query[-1], value[-1]], "feature")
    _attention(call, call.y[:-2], query[-2], key[-2])


@rule("multi_head_attention_forward", layer=True)
def multi_head_attention(call: Call) -> None:
    """From torch 2.13 on, a tape has the ops inside this call in its place."""
    query, key, value = (call.axes(given) for given in call.op.args[:3])
    weights = call.results[1] if len(call.results) > 1 else ()
    batch = query[1] if len(query) == 3 else None
    call.same([query[0]], [call.y[0], *weights[-2:-1]])
    # `add_bias_kv` and `add_zero_attn` each add a key.
    call.same([key[0], value[0]], [axis for axis in weights[-1:] if call.sizes[axis] == call.sizes[key[0]]])
    if batch is not None:
        call.same([batch, key[1], value[1]], [call.y[1], *weights[:1]])
        call.name([batch], "batch")
    call.found += (Claim(axis, "token", batch) for axis in (query[0], key[0], *weights[-1:]))
    call.name([query[-1], key[-1], value[-1], call.y[-1]], "feature")
    call.name(weights[-3:-2] if len(weights) > len(query) else (), "head")
    for given in filter(call.is_weight, call.op.inputs[3:]):
        call.name(call.weight(given)[-2:], "feature")
