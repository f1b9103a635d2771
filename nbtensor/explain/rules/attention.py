"""Scaled dot-product attention: back through the weighted sum, the softmax and the scores."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nbtensor.explain.explanation import Panel
from nbtensor.explain.registry import Worked, family
from nbtensor.explain.rules.dropout import redraw
from nbtensor.explain.rules.products import above, product
from nbtensor.recording import Op


@dataclass(frozen=True)
class Attention:
    """One call, as `(weights * kept) @ value`, where `weights` is the softmax of the scores.

    `kept` is dropout's scaled mask, and `sharing` how many query heads share one of keys and values.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    weights: Tensor
    kept: Tensor | None
    masked: bool
    sharing: int = 1

    @property
    def applied(self) -> Tensor:
        return self.weights if self.kept is None else self.weights * self.kept

    def cancelling(self, grad: Tensor, factor: Tensor) -> Tensor:
        """A bound on the terms that cancel in the softmax's gradient, once multiplied by `factor`."""
        if not grad.numel() or not self.value.numel():
            return factor
        return self.scale * grad.abs().sum(-1).amax() * self.value.abs().amax() * factor

    def scores_gradient(self, grad: Tensor, by_weights: Tensor | float = 0) -> Tensor:
        """`by_weights` is any gradient that reached the applied weights by another way."""
        at_weights = grad @ self.value.mT + by_weights
        at_weights = at_weights if self.kept is None else at_weights * self.kept
        return self.weights * (at_weights - (at_weights * self.weights).sum(-1, keepdim=True))


def additive(mask: Tensor, like: Tensor) -> Tensor:
    """A mask as a term of the scores. True marks what may be attended to."""
    return mask if mask.is_floating_point() else like.new_zeros(mask.shape).masked_fill(~mask, -math.inf)


def attention(
    op: Op,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Attention | None:
    sharing = query.shape[-3] // key.shape[-3] if enable_gqa else 1
    if sharing > 1:
        key, value = key.repeat_interleave(sharing, -3), value.repeat_interleave(sharing, -3)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = scale * query @ key.mT
    if is_causal:
        scores = scores + additive(scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), scores)
    if attn_mask is not None:
        scores = scores + additive(attn_mask, scores)
    # A query that may attend to nothing gets weights of 0 from torch, where softmax gives NaN.
    weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
    kept = None
    if dropout_p > 0:
        if dropout_p == 1 or (drawn := redraw(op, weights, dropout_p)) is None:
            return None
        kept = drawn.to(weights.dtype) / (1 - dropout_p)
    return Attention(query, key, value, scale, weights, kept, is_causal or attn_mask is not None, sharing)


def _with_definitions(
    worked: Worked, call: Attention, latex: str, text: str, scores: Tensor | None = None
) -> Worked:
    """Add the definitions of the weights P and, if it is used, of the scores' gradient S."""
    mask = r" + \text{mask}" if call.masked else ""
    where = [r"{P} = \operatorname{softmax}\left({scale} \cdot {query} @ {key}^\top" + mask + r"\right)"]
    if scores is not None:
        at_weights = r"{grad} @ {value}^\top"
        where += [
            "{A} = " + (at_weights if call.kept is None else rf"{{D}} \odot \left({at_weights}\right)"),
            r"{S} = {P} \odot \left({A} - \sum_{keys} {A} \odot {P}\right)",
        ]
    if call.kept is not None:
        where.append(r"{D} = \mathbf{1}[\text{kept}] / (1 - {dropout_p})")
    symbols = {"P": call.weights, "D": call.kept, "S": scores, "A": scores}
    facts = worked.facts | symbols | {"keys": "axis -1", "scale": call.scale}
    return replace(worked, facts=facts, latex=latex, text=text, where=tuple(where))


def _sum_shared_heads(worked: Worked, call: Attention) -> Worked:
    """Add up the query heads that shared one head of keys and values."""
    if call.sharing == 1:
        return worked
    assert isinstance(worked.value, Tensor)
    return replace(
        worked,
        value=worked.value.unflatten(-3, (-1, call.sharing)).sum(-3),
        latex=r"\sum_{\text{heads that share it}} " + worked.latex,
        picture=("Σ sharing heads", *worked.picture),
    )


def by_query(grad: Tensor, call: Attention) -> Worked:
    scores = call.scores_gradient(grad)
    worked = product(above(call.scale * scores, "at the scores, scaled"), Panel("{key}", call.key, "local"))
    text = "{grad} goes back through {value} and the softmax to the scores, then through {key}: {shapes}"
    worked = replace(worked, cancelling=call.cancelling(grad, call.key))
    return _with_definitions(worked, call, r"{scale} \cdot {S} @ {key}", text, scores)


def by_key(grad: Tensor, call: Attention) -> Worked:
    scores = call.scores_gradient(grad)
    worked = product(
        above(call.scale * scores.mT, "at the scoresᵀ, scaled"), Panel("{query}", call.query, "local")
    )
    text = "{grad} goes back through {value} and the softmax to the scores, then through {query}: {shapes}"
    worked = replace(worked, cancelling=call.cancelling(grad, call.query))
    return _sum_shared_heads(
        _with_definitions(worked, call, r"{scale} \cdot {S}^\top @ {query}", text, scores), call
    )


def by_value(grad: Tensor, call: Attention) -> Worked:
    worked = product(Panel("attention weightsᵀ", call.applied.mT, "local"), above(grad))
    latex = r"{P}^\top @ {grad}" if call.kept is None else r"({D} \odot {P})^\top @ {grad}"
    text = "Each row of {value} collects {grad} from each query, by the attention that it paid: {shapes}"
    return _sum_shared_heads(_with_definitions(worked, call, latex, text), call)


def by_mask(grad: Tensor, call: Attention) -> Worked:
    scores = call.scores_gradient(grad)
    text = "{attn_mask} was added to the scores, so it gets {grad} as it reaches them through the softmax"
    return _with_definitions(Worked(scores), call, "{S}", text, scores)


family(
    "scaled_dot_product_attention",
    attention,
    {"query": by_query, "key": by_key, "value": by_value, "attn_mask": by_mask},
    structural=False,
)
