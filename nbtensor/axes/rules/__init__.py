"""What each op does with its axes. An op without a rule says nothing, so names stop there."""

from functools import lru_cache

import torch

from nbtensor.axes.call import RULES, Rule
from nbtensor.axes.rules import elementwise, indexing, layers, products, reductions, shapes

__all__ = ["elementwise", "indexing", "layers", "products", "reductions", "rule_for", "shapes"]


@lru_cache(maxsize=4096)
def rule_for(name: str) -> Rule | None:
    if name in RULES:
        return RULES[name]
    if name.startswith(("_foreach_", "_fused_")):
        return elementwise.for_each
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in getattr(packet, "overloads", list)()]
    return elementwise.pointwise if any(torch.Tag.pointwise in each.tags for each in overloads) else None
