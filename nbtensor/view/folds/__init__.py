"""The tree in which a recording's ops fold away, and how much of it a scene holds."""

from nbtensor.view.folds.fold import Fold
from nbtensor.view.folds.outline import FoldTree, Outline

__all__ = ["Fold", "FoldTree", "Outline"]
