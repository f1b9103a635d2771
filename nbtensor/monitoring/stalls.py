"""Finds layers that get gradient step after step, and whose weights have never moved."""

from collections import Counter
from collections.abc import Mapping

from torch import Tensor

from nbtensor.common.words import first_few
from nbtensor.monitoring.history import Row
from nbtensor.monitoring.layers import Layers
from nbtensor.monitoring.weights import fingerprint

#: After so many steps with gradient and no update, a layer has stalled.
_STEPS = 10


class Stalls:
    """A layer that has moved once is left alone: at the end of a healthy run, updates vanish in rounding."""

    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        #: The layers that have moved or been reported.
        self._settled: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._fingerprints: dict[str, list[int]] = {}
        #: By layer, the highest learning rate that its optimiser has had.
        self._rates: dict[str, float] = {}

    def add(self, row: Row, rates: Mapping[int, float | None]) -> None:
        """`rates` has the learning rate of each parameter that is in an optimiser, by `id`."""
        for layer, ratio in row.numbers["update_ratio"].items():
            if ratio:
                self._settled.add(layer)
            if layer in self._settled:
                self._counts.pop(layer, None)
            elif not row.skipped and row.numbers["gradient_norm"].get(layer):
                own = self._tensors_of(layer)
                if layer not in self._fingerprints:
                    self._fingerprints[layer] = fingerprint(own)
                rate = max(rates.get(id(tensor)) or 0.0 for tensor in own) if own else 0.0
                # In a warm-up, the first rates may be too small to change a weight.
                self._counts[layer] = 1 if rate > self._rates.get(layer, 0.0) else self._counts[layer] + 1
                self._rates[layer] = max(rate, self._rates.get(layer, 0.0))

    def judge(self, rates: Mapping[int, float | None]) -> tuple[str, str] | None:
        """The first layer that has newly stalled, and a phrase on all of them."""
        due = [layer for layer, count in self._counts.items() if count >= _STEPS]
        self._settled.update(due)
        for layer in due:
            del self._counts[layer]
        stalled = [
            layer for layer in due if fingerprint(self._tensors_of(layer)) == self._fingerprints[layer]
        ]
        if not stalled:
            return None
        first, names = stalled[0], first_few([f"`{layer}`" for layer in stalled])
        own = self._tensors_of(first)
        if not any(id(tensor) in rates for tensor in own):
            cause = f"No optimiser that has stepped holds the parameters of `{first}`."
        elif all(rates.get(id(tensor), 0) == 0 for tensor in own):
            cause = f"The learning rate of `{first}` is 0."
        else:
            dtype = str(own[0].dtype).removeprefix("torch.")
            cause = f"The updates of `{first}` are too small for {dtype}, or are made from a zeroed gradient."
        verb = "has" if len(stalled) == 1 else "have"
        return first, f"{names} {verb} had gradient for {_STEPS} steps, and never moved. {cause}"

    def _tensors_of(self, layer: str) -> list[Tensor]:
        return [tensor for tensor, name in self._layers.parameters.values() if name == layer]
