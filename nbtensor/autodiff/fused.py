"""Differentiable forms of the fused kernels whose backward torch cannot differentiate."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Grads = tuple[Tensor | None, ...]
#: The result of a node's op, computed again from plain ops, and the inputs that it was computed from.
Unfused = tuple[Tensor, list[Tensor]]

#: The most elements that the differences between all pairs of `cdist`'s points may have.
_MAX_DIFFERENCES = 2**26


def is_fused(node: Any) -> bool:
    return _unfuser(node) is not None


def unfused_gradients(node: Any, sent: Grads, given: Grads) -> Grads:
    """What a fused node sent, computed so that it can be differentiated. For a hook on that node.

    Where there is no such form, it returns `sent`.
    """
    unfuse = _unfuser(node)
    if unfuse is None or given[0] is None or (found := unfuse(node)) is None:
        return sent
    result, inputs = found
    wanted = [tensor for tensor, grad in zip(inputs, sent, strict=False) if grad is not None]
    wanted = [tensor for tensor in wanted if tensor.requires_grad]
    grads = torch.autograd.grad(result, wanted, given[0], create_graph=True) if wanted else ()
    by_input = dict(zip(map(id, wanted), grads, strict=True))
    return tuple(by_input.get(id(inputs[at])) if at < len(inputs) else grad for at, grad in enumerate(sent))


def _unfuser(node: Any) -> Callable[[Any], Unfused | None] | None:
    name = type(node).__name__
    return _attention if name.startswith("ScaledDotProduct") else _cdist if name == "CdistBackward0" else None


def _attention(node: Any) -> Unfused | None:
    if node._saved_dropout_p:  # only the kernel knows which weights it dropped
        return None
    mask = getattr(node, "_saved_attn_mask", getattr(node, "_saved_attn_bias", None))
    inputs = _aliases(node._saved_query, node._saved_key, node._saved_value, mask)
    query, key, value = inputs[:3]
    mask = inputs[3] if mask is not None else None
    if mask is not None and node._saved_is_causal:
        future = torch.ones(query.size(-2), key.size(-2), dtype=torch.bool, device=query.device).triu(1)
        mask = mask.masked_fill(future, -torch.inf)
    result, _ = torch.ops.aten._scaled_dot_product_attention_math(
        query,
        key,
        value,
        mask,
        is_causal=node._saved_is_causal and mask is None,
        scale=node._saved_scale,
        enable_gqa=query.size(-3) != key.size(-3),
    )
    return result, inputs


def _cdist(node: Any) -> Unfused | None:
    first, second = inputs = _aliases(node._saved_x1, node._saved_x2)
    if first.numel() * second.size(-2) > _MAX_DIFFERENCES or not node._saved_p:
        return None
    return torch.linalg.vector_norm(first.unsqueeze(-2) - second.unsqueeze(-3), node._saved_p, -1), inputs


def _aliases(*tensors: Tensor | None) -> list[Tensor]:
    """Each argument gets a gradient of its own, even if one is, or was computed from, another."""
    return [tensor.view_as(tensor) for tensor in tensors if tensor is not None]
