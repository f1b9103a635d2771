"""Cuts a training loop into steps, and measures each.

A step is the backward passes that lead to one update. Its gradients are measured as each pass ends, before
any clipping. The step ends, and its update is measured, when a new pass begins after the weights have
changed. So updates by hand count as well as an optimiser's.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from nbtensor.common.torch_state import unobserved, version_of
from nbtensor.monitoring import patches, sizes
from nbtensor.monitoring.activations import Activations, ForwardCall, LayerCall
from nbtensor.monitoring.history import Alarm, History, Measure, Row
from nbtensor.monitoring.layers import Layers
from nbtensor.monitoring.origin import find_origin, mark_derivatives

#: A `GradScaler` halves its scale after each overflow. From this scale down, an overflow is a real fault.
_MIN_USEFUL_SCALE = 2.0**-10
#: How many autograd nodes below a loss are searched for its scaling, as in `scaler.scale(loss) / 4`.
_MAX_SEARCHED = 8
#: Measuring activations and updates slows a step by a quarter, so a model with more elements is sampled.
_LARGE_MODEL = 524_288
#: Such a model has them measured at one step in this many.
_SAMPLE_EVERY = 10

#: By the id of a parameter: its layer, and the norm of its gradient.
_Norms = dict[int, tuple[str, float]]


@dataclass(slots=True)
class _Step:
    weights: sizes.Weights
    norms: _Norms = field(default_factory=dict)
    #: The sum and the count of each layer's measurements of its outputs, over its calls.
    activations: dict[tuple[Measure, str], tuple[float, int]] = field(default_factory=dict)
    #: The identity and version of each `.grad` after the last `backward`, to tell when it is cleared.
    grad_states: dict[int, object] = field(default_factory=dict)
    optimizers: set[int] = field(default_factory=set)
    has_closure: bool = False
    scaler: GradScaler | None = None
    failed: bool = False


class Steps:
    """A listener that fills a history. `on_step` follows each new row, and `on_alarm` may raise.

    `measure_every_step` measures every step in full, however large the model.
    """

    def __init__(
        self,
        model: nn.Module,
        history: History,
        on_step: Callable[[], None],
        on_alarm: Callable[[Alarm], None],
        measure_every_step: bool,
    ) -> None:
        self._layers = Layers(model)
        self._activations = Activations(self._layers)
        self._history, self._on_step, self._on_alarm = history, on_step, on_alarm
        self._step: _Step | None = None
        self._has_optimizer = False
        self._measure_every_step = measure_every_step
        #: Whether to call `on_alarm`. Clear it after the first alarm, since finding the origin is slow.
        self.reports_alarms = True
        self.on_module = self._activations.on_module
        history.types = self._layers.types

    def unfinished(self) -> Row | None:
        """The row of the step in progress. None if an optimiser has yet to use its gradients."""
        step = self._step
        if step is None or not step.norms:
            return None
        with unobserved():
            row = self._row(step)
        used = step.optimizers or step.failed or row.skipped or any(row.numbers["update_ratio"].values())
        return row if used or not self._has_optimizer else None

    def finish(self) -> None:
        if (row := self.unfinished()) is not None:
            self._history.append(row)
        self._step = None

    def on_pass(self, roots: Sequence[Any], asked: Sequence[Any] | None, run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        if asked is not None:
            run = partial(_marking_derivatives, roots, run)
            if not self._could_train(asked):
                return run()
        with unobserved():
            before = self._grad_states()
            step = self._step_for_pass(before)
        forwards: dict[ForwardCall, None] = {}
        self._activations.reached = forwards
        try:
            result = run()
        finally:
            self._activations.reached = None
        with unobserved():
            if asked is None:
                new = {key: state for key, state in self._grad_states().items() if state != before.get(key)}
                step.grad_states |= new
                grads = {key: self._layers.parameters[key][0].grad for key in new}
            else:
                grads = {id(tensor): grad for tensor, grad in zip(asked, result, strict=True)}
            self._after_pass(step, grads, list(forwards), roots)
        return result

    def on_optimizer(self, optimizer: Optimizer, has_closure: bool) -> None:
        __tracebackhide__ = True
        known = self._layers.parameters
        ours = [
            tensor for group in optimizer.param_groups for tensor in group["params"] if id(tensor) in known
        ]
        if not ours:
            return
        self._has_optimizer = True
        with unobserved():
            step = self._step
            if step is not None and id(optimizer) in step.optimizers:
                if patches.optimizers_running() > 1:  # a subclass has called `super().step()`
                    return
                self._end_step(self._row(step))
            step = self._step or self._begin_step()
            step.has_closure |= has_closure
            if step.scaler is None and not (has_closure and not step.norms):
                # The loop may have set or changed `.grad` since the backward pass.
                norms = self._norms({id(tensor): tensor.grad for tensor in ours}, 1.0)
                kept = {key: step.norms[key] for key in step.grad_states if key in step.norms}
                step.norms |= norms | kept | {key: norms[key] for key in _nonfinite(norms)}
                self._check(step, norms, [], ())
            step.optimizers.add(id(optimizer))
            # Skip measuring only if there is an optimiser. Otherwise only the weights show where a step ends.
            is_sampled = not self._measure_every_step and self._layers.size > _LARGE_MODEL
            self._activations.paused = is_sampled and (self._history.count + 1) % _SAMPLE_EVERY != 0

    def on_scaler_update(self, scaler: GradScaler) -> None:
        if self._step is not None and self._step.scaler is scaler:
            with unobserved():
                row = self._row(self._step)
                row.skipped |= not self._step.optimizers and not any(row.numbers["update_ratio"].values())
                self._end_step(row)

    def _could_train(self, asked: Sequence[Any]) -> bool:
        """Whether this `autograd.grad` may feed an update: it asks for parameters, and no `backward` ran."""
        if self._step is not None and self._step.grad_states and not self._step.optimizers:
            return False
        return any(id(tensor) in self._layers.parameters for tensor in asked)

    def _grad_states(self) -> dict[int, object]:
        return {
            key: (grad._cdata, version_of(grad))
            for key, (tensor, _) in self._layers.parameters.items()
            if tensor.is_leaf and (grad := tensor.grad) is not None
        }

    def _step_for_pass(self, states: Mapping[int, object]) -> _Step:
        step = self._step
        if step is None:
            return self._begin_step()
        if step.has_closure and patches.optimizers_running():
            return step
        if not step.norms:  # only other models' passes have run
            return self._begin_step()
        cleared = any(states.get(key) != state for key, state in step.grad_states.items())
        if self._has_optimizer and not (step.optimizers or cleared):
            return step
        row = self._row(step)
        moved = any(row.numbers["update_ratio"].values())
        # With an optimiser, clearing `.grad` ends no step: a GAN's critic is cleared twice for each update.
        if step.optimizers or moved or (cleared and (step.failed or not self._has_optimizer)):
            self._end_step(row)
            return self._begin_step()
        if cleared:
            step.activations.clear()
        return step

    def _after_pass(
        self,
        step: _Step,
        grads: Mapping[int, Tensor | None],
        forwards: list[ForwardCall],
        roots: Sequence[Any],
    ) -> None:
        __tracebackhide__ = True
        scaler = _scaler_of(roots)
        scale = scaler.get_scale() if scaler else 1.0
        norms = self._norms(grads, scale)
        # Keep only a closure's first pass. The later ones, as in a line search, are at trial weights.
        if not (step.has_closure and step.norms):
            step.norms |= norms
            _add_activations(step, forwards)
        if norms:
            step.scaler = scaler
        if scaler is None or scale <= _MIN_USEFUL_SCALE:
            self._check(step, norms, [call for forward in forwards for call in forward.calls], roots)

    def _norms(self, grads: Mapping[int, Tensor | None], scale: float) -> _Norms:
        known = self._layers.parameters
        found = {
            key: sizes.elements(grad)
            for key, grad in grads.items()
            if key in known and grad is not None and sizes.has_numbers(grad)
        }
        norms = sizes.norms(list(found.values()))
        return {key: (known[key][1], norm / (scale or 1.0)) for key, norm in zip(found, norms, strict=True)}

    def _check(self, step: _Step, norms: _Norms, calls: list[LayerCall], roots: Sequence[Any]) -> None:
        __tracebackhide__ = True
        nonfinite = _nonfinite(norms)
        if not nonfinite:
            return
        step.failed = True
        step.norms |= {key: norms[key] for key in nonfinite}
        if self.reports_alarms:
            layer, cause = find_origin(nonfinite, calls, roots, self._layers.parameters)
            if not roots:
                cause = f"Layer `{layer}` had it when the optimiser was called, not after a backward pass."
            kind = "NaN" if any(math.isnan(norms[key][1]) for key in nonfinite) else "infinite"
            self._on_alarm(Alarm(self._history.count, layer, kind, cause))

    def _begin_step(self) -> _Step:
        self._layers.refresh()
        self._step = None  # so that two copies of the weights are never held
        self._step = _Step(sizes.Weights({} if self._activations.paused else self._layers.parameters))
        return self._step

    def _end_step(self, row: Row) -> None:
        self._history.append(row)
        self._step = None
        self._on_step()

    def _row(self, step: _Step) -> Row:
        row = Row()
        norms = sizes.by_layer(step.norms.values())
        row.skipped = step.scaler is not None and not step.failed and math.inf in norms.values()
        row.numbers["gradient_norm"] = dict.fromkeys(norms, math.nan) if row.skipped else norms
        row.numbers["update_ratio"] = step.weights.update_ratios()
        for (measure, layer), (total, calls) in step.activations.items():
            row.numbers[measure][layer] = total / calls
        return row


def _add_activations(step: _Step, forwards: list[ForwardCall]) -> None:
    found: list[tuple[tuple[Measure, str], Tensor]] = []
    for forward in forwards:
        found += [(("activation_std", c.layer.name), c.std) for c in forward.calls if c.std is not None]
        found += [(("dead_or_saturated", layer), fraction) for layer, fraction in forward.fractions]
    for (key, _), number in zip(found, sizes.fetch([tensor for _, tensor in found]), strict=True):
        total, calls = step.activations.get(key, (0.0, 0))
        step.activations[key] = total + (math.inf if math.isnan(number) else number), calls + 1


def _marking_derivatives(roots: Sequence[Any], run: Callable[[], Any]) -> Any:
    __tracebackhide__ = True
    grads = run()
    with unobserved():
        mark_derivatives(roots, grads)
    return grads


def _nonfinite(norms: _Norms) -> dict[int, str]:
    return {key: layer for key, (layer, norm) in norms.items() if not math.isfinite(norm)}


def _scaler_of(roots: Sequence[Any]) -> GradScaler | None:
    nodes: list[Any] = [root.grad_fn for root in roots if isinstance(root, Tensor)]
    for node in filter(None, nodes):
        scaler: GradScaler | None = node.metadata.get(patches.SCALER)
        if scaler is not None:
            return scaler
        if len(nodes) < _MAX_SEARCHED:
            nodes += [below for below, _ in node.next_functions]
    return None
