"""The backward passes that lead to one update of the weights, and what was measured in them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from nbtensor.common.torch_state import version_of
from nbtensor.monitoring import patches, sizes
from nbtensor.monitoring.activations import Totals
from nbtensor.monitoring.layers import Layers

#: A `GradScaler` halves its scale after each overflow. From this scale down, an overflow is a real fault.
_MIN_USEFUL_SCALE = 2.0**-10
#: How many autograd nodes below a loss are searched for its scaling, as in `scaler.scale(loss) / 4`.
_MAX_SEARCHED = 8

#: By the `id` of a parameter, the norm of its gradient.
Norms = dict[int, float]


@dataclass(eq=False, slots=True)
class Update:
    """Its numbers are unscaled, and are from before any clipping."""

    norms: Norms = field(default_factory=dict)
    #: The sum over its passes of the scalar that each began at. None if none began at one.
    loss: float | None = None
    passes: int = 0
    activations: Totals = field(default_factory=Totals)
    #: The identity and version of each `.grad` after the last `backward`, to tell when it is cleared.
    grad_states: dict[int, object] = field(default_factory=dict)
    scaler: GradScaler | None = None
    scale: float = 1.0
    #: The layer at which a NaN or infinity began, and a sentence on it.
    origin: tuple[str, str] | None = None
    #: A rough size of the gradient that came from this rank's own batch.
    own_gradient: float = 0.0
    #: The optimisers that have used its gradients, by `id`, and their parameters.
    optimizers: set[int] = field(default_factory=set)
    stepped: set[int] = field(default_factory=set)
    #: Whether its passes are over, so that it has been checked for alarms and belongs to a step.
    is_judged: bool = False

    @property
    def nonfinite(self) -> list[int]:
        return [key for key, norm in self.norms.items() if not math.isfinite(norm)]

    @property
    def may_overflow(self) -> bool:
        """Whether a gradient that is not finite only tells a `GradScaler` to lower its scale."""
        return self.scaler is not None and self.scale > _MIN_USEFUL_SCALE

    @property
    def is_skipped(self) -> bool:
        return self.may_overflow and bool(self.nonfinite)

    def add_pass(self, roots: Sequence[Any]) -> None:
        self.passes += 1
        self.scaler = _scaler_of(roots)
        self.scale = (self.scaler.get_scale() if self.scaler else 1.0) or 1.0
        scalars = [sizes.local(root) for root in roots if isinstance(root, Tensor) and root.numel() == 1]
        if len(scalars) == len(roots) and all(sizes.has_numbers(n) and not n.is_complex() for n in scalars):
            total = sum(sizes.fetch([scalar.detach().reshape(()) for scalar in scalars]))
            self.loss = (self.loss or 0.0) + total / self.scale

    def measure_again(self, grads: Mapping[int, Tensor | None]) -> None:
        """An optimiser is about to use these. The loop may have set or changed them since the last pass.

        All are measured, since a write through `.data` or NumPy leaves no trace.
        """
        norms, has_scaler = measure(grads, 1.0), self.scaler is not None
        for key, norm in norms.items():
            is_new = not has_scaler and (key not in self.grad_states or key not in self.norms)
            if is_new or (math.isfinite(self.norms.get(key, 0.0)) and not math.isfinite(norm)):
                self.norms[key] = norm
        if not all(map(math.isfinite, norms.values())):
            self.scaler = None  # the scaler did not skip the step, so these will reach the weights


def grad_states(layers: Layers) -> dict[int, object]:
    return {
        key: (grad._cdata, version_of(sizes.local(grad)))
        for key, (tensor, _) in layers.parameters.items()
        if tensor.is_leaf and (grad := tensor.grad) is not None
    }


def measure(grads: Mapping[int, Tensor | None], scale: float) -> Norms:
    """Under FSDP2 these are the norms of this rank's parts, of which some may be empty."""
    parts = {key: sizes.local(grad) for key, grad in grads.items() if grad is not None}
    found = {key: sizes.elements(part) for key, part in parts.items() if sizes.has_numbers(part)}
    empty = {key: 0.0 for key, part in parts.items() if part is not grads[key] and not part.numel()}
    norms = sizes.norms(list(found.values()))
    return empty | {key: norm / scale for key, norm in zip(found, norms, strict=True)}


def _scaler_of(roots: Sequence[Any]) -> GradScaler | None:
    nodes: list[Any] = [root.grad_fn for root in roots if isinstance(root, Tensor)]
    for node in filter(None, nodes):
        scaler: GradScaler | None = node.metadata.get(patches.SCALER)
        if scaler is not None:
            return scaler
        if len(nodes) < _MAX_SEARCHED:
            nodes += [below for below, _ in node.next_functions]
    return None
