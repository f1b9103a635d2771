"""`nn.MultiheadAttention`, which torch runs as one call: three projections, attention, and a fourth."""

from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nbtensor.explain.explanation import Panel
from nbtensor.explain.registry import Worked, family
from nbtensor.explain.rules.attention import Attention, additive, attention
from nbtensor.explain.rules.products import above, product, rows
from nbtensor.recording import Op

INPUTS = ("query", "key", "value")
PROJECTED = ("G_Q", "G_K", "G_V")
DEFINITIONS = (
    r"{Q}, {K}, {V} \text{ are the projected heads, and } {P} \text{ their attention weights}",
    r"{H} = {grad} @ {out_proj_weight} \text{, split into heads}",
    r"{S} \text{ is } {H} @ {V}^\top \text{ taken back through the softmax}",
    r"{G_Q} = {scale} \cdot {S} @ {K}",
    r"{G_K} = {scale} \cdot {S}^\top @ {Q}",
    r"{G_V} = {P}^\top @ {H}",
)


@dataclass(frozen=True)
class MultiHead:
    """One call. `inputs` are laid out as (length, batch, features), even if there was no batch."""

    inputs: list[Tensor]
    projections: list[Tensor]
    output_projection: Tensor
    heads: Attention
    batched: bool

    def backward(self, grads: list[Tensor]) -> dict[str, Tensor]:
        """Every stage of the way back, under its symbol in `DEFINITIONS`."""
        q, k, v, count = self.heads.query, self.heads.key, self.heads.value, self.heads.query.shape[1]
        at_heads = _split((grads[0] if self.batched else grads[0][:, None]) @ self.output_projection, count)
        at_weights: Tensor | float = 0
        if len(grads) > 1:  # the weights were returned too, for each head or as the heads' mean
            returned = grads[1] if self.batched else grads[1][None]
            at_weights = returned if returned.ndim == 4 else returned[:, None] / count
        scores = self.heads.scores_gradient(at_heads, at_weights)
        return {
            "Q": q,
            "K": k,
            "V": v,
            "P": self.heads.weights,
            "H": at_heads,
            "S": scores,
            "G_Q": _merge(self.heads.scale * scores @ k),
            "G_K": _merge(self.heads.scale * scores.mT @ q),
            "G_V": _merge(self.heads.applied.mT @ at_heads),
        }

    def definitions(self, grads: list[Tensor]) -> tuple[str, ...]:
        dropped = r"\text{dropout's mask scales both } {P} \text{ in } {G_V} \text{ and } {H} @ {V}^\top"
        returned = r"\text{the gradient of the returned weights is added to } {H} @ {V}^\top"
        applies = {dropped: self.heads.kept is not None, returned: len(grads) > 1 and bool(grads[1].any())}
        return (*DEFINITIONS, *(line for line in applies if applies[line]))


def _split(tensor: Tensor, heads: int) -> Tensor:
    return torch.unflatten(tensor, -1, (heads, -1)).permute(1, 2, 0, 3)


def _merge(tensor: Tensor) -> Tensor:
    return tensor.permute(2, 0, 1, 3).flatten(2)


def multi_head(
    op: Op,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> MultiHead | None:
    if in_proj_weight is None or use_separate_proj_weight or bias_k is not None or add_zero_attn:
        return None
    inputs = [x if query.ndim == 3 else x[:, None] for x in (query, key, value)]
    projections = list(in_proj_weight.chunk(3))
    biases = [None] * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
    q, k, v = (_split(F.linear(*parts), num_heads) for parts in zip(inputs, projections, biases, strict=True))
    mask = None
    # Here, unlike in scaled_dot_product_attention, True marks what may not be attended to.
    if attn_mask is not None:
        mask = attn_mask if attn_mask.is_floating_point() else additive(~attn_mask, q)
        mask = mask.unflatten(0, (-1, num_heads)) if mask.ndim == 3 else mask
    if key_padding_mask is not None:
        padding = key_padding_mask if key_padding_mask.is_floating_point() else additive(~key_padding_mask, q)
        mask = padding.reshape(len(q), 1, 1, -1) + (0 if mask is None else mask)
    heads = attention(op, q, k, v, mask, dropout_p if training else 0)
    # Asked for the weights, torch uses a plain softmax, which is NaN for a query that may attend to nothing.
    if heads is None or (need_weights and not heads.weights.any(-1).all()):
        return None
    return MultiHead(inputs, projections, out_proj_weight, heads, query.ndim == 3)


def _with_definitions(worked: Worked, call: MultiHead, grads: list[Tensor], latex: str, text: str) -> Worked:
    facts = worked.facts | {"scale": call.heads.scale}
    return replace(worked, facts=facts, latex=latex, text=text, where=call.definitions(grads))


def by_input(nth: int, grads: list[Tensor], call: MultiHead) -> Worked:
    stages, name = call.backward(grads), INPUTS[nth]
    own = stages[PROJECTED[nth]] if call.batched else stages[PROJECTED[nth]][:, 0]
    weight = Panel(f"{name} rows of {{in_proj_weight}}", call.projections[nth], "local")
    worked = product(above(own, f"at the projected {name}"), weight, None, **stages)
    latex = rf"{{{PROJECTED[nth]}}} @ {{in_proj_weight}}_{{\text{{{name} rows}}}}"
    text = f"{{grad}} goes back through the heads and the {name} rows of {{in_proj_weight}}: {{shapes}}"
    return _with_definitions(worked, call, grads, latex, text)


def by_in_weight(grads: list[Tensor], call: MultiHead) -> Worked:
    stages = call.backward(grads)
    value = torch.cat([rows(stages[key]).T @ rows(x) for key, x in zip(PROJECTED, call.inputs, strict=True)])
    thirds = r"{G_Q} \otimes {query}, {G_K} \otimes {key}, {G_V} \otimes {value}"
    latex = r"\sum_{\text{positions}} \operatorname{cat}\left(" + thirds + r"\right)"
    text = "Each third of {in_proj_weight} collects the gradient at its projection, times what it projected"
    return _with_definitions(Worked(value, stages), call, grads, latex, text)


def by_in_bias(grads: list[Tensor], call: MultiHead) -> Worked:
    stages = call.backward(grads)
    value = torch.cat([rows(stages[key]).sum(0) for key in PROJECTED])
    latex = r"\sum_{\text{positions}} \operatorname{cat}\left({G_Q}, {G_K}, {G_V}\right)"
    text = "Each third of {in_proj_bias} collects the gradient at its projection from every position"
    return _with_definitions(Worked(value, stages), call, grads, latex, text)


def by_out_weight(grads: list[Tensor], call: MultiHead) -> Worked:
    joined = rows(_merge(call.heads.applied @ call.heads.value))
    return replace(
        product(
            above(rows(grads[0]).T, "from aboveᵀ"), Panel("the heads' output", joined, "local"), O=joined
        ),
        latex=r"\left({grad}\right)^\top @ {O}",
        text="The transpose of {grad}, times the heads' joined output: {shapes}",
        where=(r"{O} \text{ is the heads' joined output, with a row for each position}",),
    )


def by_out_bias(grads: list[Tensor], call: MultiHead) -> Worked:
    return Worked(grads[0], latex="{grad}", text="{grad} goes to {out_proj_bias} as it is")


family(
    "multi_head_attention_forward",
    multi_head,
    {
        **{name: partial(by_input, nth) for nth, name in enumerate(INPUTS)},
        "in_proj_weight": by_in_weight,
        "in_proj_bias": by_in_bias,
        "out_proj_weight": by_out_weight,
        "out_proj_bias": by_out_bias,
    },
    structural=False,
)
