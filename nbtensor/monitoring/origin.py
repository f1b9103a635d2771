"""Where a NaN or infinite gradient arose. It spreads to every earlier layer, and often to all of them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from nbtensor.capture import nodes_below
from nbtensor.common.stats import count_nonfinite
from nbtensor.monitoring.activations import LayerCall
from nbtensor.monitoring.sizes import has_numbers, local

_DERIVATIVE = "nbtensor derivative"


def mark_derivatives(roots: Sequence[Any], grads: Sequence[Tensor | None]) -> None:
    """A device's thread has its own count of nodes, so those that it made do not tell the order of use."""
    if made := [grad for grad in grads if grad is not None and grad.requires_grad and not grad.is_cpu]:
        old = set(nodes_below(roots))
        for node in set(nodes_below(made, old.__contains__)) - old:
            node.metadata[_DERIVATIVE] = True


def find_origin(
    nonfinite: Mapping[int, str],
    calls: Sequence[LayerCall],
    roots: Sequence[Any],
    parameters: Mapping[int, tuple[Tensor, str]],
) -> tuple[str, str]:
    """The layer and a sentence on the cause. `nonfinite` maps each such parameter's id to its layer."""
    calls = sorted(calls, key=lambda call: call.order)
    nearest = _nearest_to_loss(nonfinite, roots)
    found = in_weights(parameters) or _in_forward(calls) or _in_loss(roots, nearest)
    return found or _in_backward(calls, nearest, set(nonfinite.values()))


def in_weights(parameters: Mapping[int, tuple[Tensor, str]]) -> tuple[str, str] | None:
    for tensor, layer in parameters.values():
        # Skip frozen parameters. One may be an attention mask, which holds -inf on purpose.
        if tensor.requires_grad and has_numbers(local(tensor)) and any(count_nonfinite(local(tensor))):
            return layer, f"The weights of layer `{layer}` were already not finite."
    return None


def _in_forward(calls: Sequence[LayerCall]) -> tuple[str, str] | None:
    sums = [
        (call, total) for call in calls for total in (call.input_sum, call.output_sum) if total is not None
    ]
    # Masks hold -inf on purpose. So find the first NaN or +inf, then go back over any -inf just before it.
    at = next((at for at, (_, total) in enumerate(sums) if not float(total) < math.inf), None)
    if at is None:
        return None
    while at and _is_nonfinite(sums[at - 1][1]):
        at -= 1
    call, total = sums[at]
    layer = call.layer.name
    if total is call.output_sum:
        return layer, f"It arose in the forward pass of layer `{layer}`, whose input was still finite."
    if call is calls[0]:
        return layer, f"The input of the first layer, `{layer}`, was already not finite: check the batch."
    before = sums[at - 1][0].layer.name
    return layer, f"It arose in the forward pass, between layer `{before}` and layer `{layer}`."


def _in_loss(roots: Sequence[Any], nearest: str) -> tuple[str, str] | None:
    if not any(any(count_nonfinite(root)) for root in roots if has_numbers(root)):
        return None
    return nearest, f"The loss was itself not finite, and its gradient reached layer `{nearest}` first."


def _in_backward(calls: Sequence[LayerCall], nearest: str, spoiled: set[str]) -> tuple[str, str]:
    def was_given_one(call: LayerCall) -> bool:
        if call.gradient_sum is None:
            return call.is_reached and call.layer.tells_of_nan and call.layer.name in spoiled
        return _is_nonfinite(call.gradient_sum)

    entered = next(filter(was_given_one, reversed(calls)), None)
    own = max((call.order for call in calls if call.layer.name == nearest), default=math.inf)
    if entered is None or entered.order < own:
        return nearest, f"It first appeared in the backward pass at layer `{nearest}`."
    for call in calls:
        # Torch's own layers rarely turn a finite gradient into NaN; code beside them is the likelier cause.
        if call.source is entered and not call.layer.is_builtin:
            layer = call.layer.name
            return layer, f"It arose in the backward pass of layer `{layer}`, and reached `{nearest}` first."
    layer = entered.layer.name
    spread = "" if layer == nearest else f", and reached `{nearest}` first"
    return layer, f"It arose in the backward pass of whatever uses the output of layer `{layer}`{spread}."


def _nearest_to_loss(nonfinite: Mapping[int, str], roots: Sequence[Any]) -> str:
    """Of these layers, the one that was used last. If the graph cannot tell, the one defined last."""
    first_use: dict[int, int] = {}
    for node in nodes_below(roots):
        for below, _ in () if _DERIVATIVE in node.metadata else node.next_functions:
            key = id(getattr(below, "variable", None))
            first_use[key] = min(first_use.get(key, node._sequence_nr()), node._sequence_nr())
    return nonfinite[max(reversed(list(nonfinite)), key=lambda key: first_use.get(key, -1))]


def _is_nonfinite(total: Tensor | None) -> bool:
    return total is not None and not math.isfinite(total)
