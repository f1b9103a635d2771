"""The built-in chain rules. Importing this package registers them."""

from nbtensor.analysis.chain.registry import RULES, chain_rule, elementwise
from nbtensor.analysis.rules import (  # noqa: F401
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
