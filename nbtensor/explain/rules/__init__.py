"""The built-in chain rules. Importing this package registers them. Read `activations` first."""

from nbtensor.explain.registry import RULES, chain_rule, elementwise
from nbtensor.explain.rules import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    contractions,
    convolution,
    dropout,
    functions,
    indexing,
    losses,
    margins,
    masks,
    multi_head,
    normalization,
    pooling,
    products,
    reductions,
    shapes,
    softmax,
    writes,
)

__all__ = ["RULES", "chain_rule", "elementwise"]
