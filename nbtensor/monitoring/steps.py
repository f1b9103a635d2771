"""Cuts a training loop into updates and steps, and measures each.

An update is the backward passes whose gradients are used together. It is judged when an optimiser is about to
use them, or else once the weights have changed, so updates by hand count too. A step is one update, or one
from each of several optimisers that take turns, as a GAN's do.
"""

import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from nbtensor.common.torch_state import is_transforming, unobserved
from nbtensor.monitoring import patches, sizes
from nbtensor.monitoring.activations import Activations, ForwardCall
from nbtensor.monitoring.alarms import Alarms
from nbtensor.monitoring.history import Alarm, History, Row
from nbtensor.monitoring.layers import Layers
from nbtensor.monitoring.origin import find_origin, mark_derivatives
from nbtensor.monitoring.ranks import find_ranks
from nbtensor.monitoring.trainers import find_counter
from nbtensor.monitoring.updates import Update, grad_states, measure
from nbtensor.monitoring.weights import Weights


class _Unmonitored(threading.local):
    #: Whether this thread is running a step again, which no monitor may count.
    is_on = False


unmonitored = _Unmonitored()


@dataclass(slots=True)
class _Step:
    number: int
    #: The trainer's own count of updates as the step began, if there is a trainer.
    count: int | None
    updates: list[Update] = field(default_factory=list)

    @property
    def stepped(self) -> set[int]:
        return set().union(*(update.stepped for update in self.updates))


class Steps:
    """A listener that fills a history. `on_step` follows each new row.

    `on_alarm` is told whether the alarm's update would make a weight NaN or infinite, and may raise.
    With `stops`, an update is judged as soon as a pass has made such a gradient.
    """

    def __init__(
        self,
        model: nn.Module | None,
        history: History,
        on_step: Callable[[], None],
        on_alarm: Callable[[Alarm, bool], None],
        stops: bool,
    ) -> None:
        self.layers = Layers(model)
        self._activations, self._alarms = Activations(self.layers), Alarms(self.layers, stops)
        self._history, self._on_step, self._on_alarm, self._stops = history, on_step, on_alarm, stops
        self.update = Update()
        #: The step that has been judged, and whose change of the weights has yet to be measured.
        self._step: _Step | None = None
        self._weights: Weights | None = None
        #: Whether `_weights` is known to be from before the present step, and from after the last.
        self._has_copy = False
        #: The learning rate of each parameter that an optimiser has stepped, by `id`.
        self._rates: dict[int, float | None] = {}
        self._counter: Callable[[], int | None] | None = None
        history.types, history.feeders = self.layers.types, self.layers.feeders

    # For a subclass.

    def start(self) -> None:
        """The block begins."""

    def stop(self) -> None:
        """The block has ended. After an interrupt, this may be called twice, and `finish` not at all."""

    def before_forward(self) -> None:
        """The loop is calling a module with gradients on."""

    def on_judged(self, step: int, alarms: Sequence[Alarm]) -> None:
        """The passes of `update` are over. If an optimiser is to use them, the weights have not yet moved."""

    def on_ended(self) -> None:
        """An update has ended with no optimiser, and no module of the next one has run."""

    @property
    def is_distributed(self) -> bool:
        return self._alarms.ranks is not None

    @property
    def has_optimizer(self) -> bool:
        return bool(self._rates)

    def next_numbers(self) -> set[int]:
        """The numbers that the step of the next update may have."""
        step = self._step
        following = max((step.number if step else self._history.last) + 1, self._count() or 0)
        if step is None or step.count is not None or not (stepped := step.stepped):
            return {following}
        others = (tensor for key, (tensor, _) in self.layers.parameters.items() if key not in stepped)
        with unobserved():
            return {following, step.number} if any(tensor.requires_grad for tensor in others) else {following}

    # Reading.

    def unfinished(self) -> Row | None:
        """The row of the step in progress. None if an optimiser has yet to use its gradients."""
        with unobserved():
            if self._step is not None:
                return self._row(self._step)
            if self._is_update_by_hand():
                return self._row(_Step(max(self.next_numbers()), None, [self.update]))
        return None

    def finish(self) -> None:
        __tracebackhide__ = True
        try:
            with unobserved():
                if self._is_update_by_hand():
                    self.judge()
        finally:
            with unobserved():
                self._end_step()
            if self._alarms.ranks is not None:
                self._alarms.ranks.leave()

    # What `patches` reports.

    def on_module(self, module: nn.Module, args: Sequence[Any], run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        if unmonitored.is_on:
            return run()
        if self._activations.is_idle and not is_transforming():
            with unobserved():
                self._meet(module)
            self.before_forward()
        return self._activations.on_module(module, args, run)

    def on_pass(self, roots: Sequence[Any], asked: Sequence[Any] | None, run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        if unmonitored.is_on:
            return run()
        if asked is not None:
            run = partial(_marking_derivatives, roots, run)
            if not self._could_train(asked):
                return run()
        # A closure's later passes, as in a line search, are at trial weights.
        is_trial = bool(self.update.optimizers) and patches.optimizers_running() > 0
        with unobserved():
            before = grad_states(self.layers)
            if not is_trial:
                self._before_pass(before)
        forwards: dict[ForwardCall, None] = {}
        self._activations.reached, self._activations.sums_all = forwards, self.is_distributed
        try:
            result = run()
        finally:
            self._activations.reached = None
        with unobserved():
            self.layers.refresh()
            known, states = self.layers.parameters, {}
            if asked is None:
                states = {key: new for key, new in grad_states(self.layers).items() if new != before.get(key)}
                grads = {key: known[key][0].grad for key in states}
            else:
                grads = {id(t): grad for t, grad in zip(asked, result, strict=True) if id(t) in known}
            if is_trial:
                self._after_trial(grads, list(forwards), roots)
            elif grads or forwards:
                self.update.grad_states |= states
                self._after_pass(grads, list(forwards), roots)
        return result

    def on_optimizer(self, optimizer: Optimizer) -> None:
        __tracebackhide__ = True
        with unobserved():
            if not self.update.passes or self.update.optimizers:
                self.layers.refresh()
            known = self.layers.parameters
            rates = {
                id(tensor): rate if isinstance(rate := group.get("lr"), int | float) else None
                for group in optimizer.param_groups
                for tensor in group["params"]
                if id(tensor) in known
            }
            if not rates:
                return
            self._rates |= rates
            if id(optimizer) in self.update.optimizers:  # no pass has run since its last step
                self.update = Update()
            update = self.update
            update.optimizers.add(id(optimizer))
            update.stepped |= rates.keys()
            # A fused optimiser is called even for a step that its scaler skips, and is told so.
            if not (update.is_skipped or getattr(optimizer, "found_inf", False)):
                update.measure_again({key: known[key][0].grad for key in rates})
            self.judge()

    def after_optimizer(self, optimizer: Optimizer) -> None:
        """A subclass may have something to do."""

    def on_scaler_update(self, scaler: GradScaler) -> None:
        __tracebackhide__ = True
        if self.update.scaler is scaler and not self.update.optimizers:
            with unobserved():
                self._end_update()
            self.on_ended()

    # Updates and steps.

    def judge(self) -> None:
        """Put `update` in its step, and raise its alarms. This does nothing the second time."""
        __tracebackhide__ = True
        update = self.update
        if update.is_judged:
            return
        update.is_judged = True
        self._counter = find_counter()
        self._make_room_for(update)
        self._step = step = self._step or _Step(max(self.next_numbers()), self._count())
        step.updates.append(update)
        self._raise_alarms(step.number)

    def _raise_alarms(self, step: int) -> None:
        __tracebackhide__ = True
        alarms = self._alarms.judge(self.update, step, self._rates)
        for alarm in alarms:
            self._history.add_alarm(alarm)
        self.on_judged(step, alarms)
        is_nonfinite = bool(self.update.nonfinite) and not self.update.may_overflow
        for alarm in alarms:
            self._on_alarm(alarm, is_nonfinite)

    def _meet(self, module: nn.Module) -> None:
        """Learn what can be learnt from a call of a module, and end the last update if that is over."""
        __tracebackhide__ = True
        self.layers.meet(module)
        update = self.update
        if not update.passes or update.is_judged:
            self._counter = self._counter or find_counter()
            self._alarms.ranks = self._alarms.ranks or find_ranks(self.layers, module)
        if update.passes and not update.optimizers:
            is_cleared = update.grad_states and not update.grad_states.keys() & grad_states(self.layers)
            if (is_cleared and (update.origin or not self._rates)) or (not self._rates and self._has_moved()):
                self._end_update()
                self.on_ended()

    def _could_train(self, asked: Sequence[Any]) -> bool:
        """Whether this `autograd.grad` may feed an update: it asks for parameters, and no `backward` ran."""
        if self.update.grad_states and not self.update.optimizers:
            return False
        return any(id(tensor) in self.layers.parameters for tensor in asked)

    def _before_pass(self, states: Mapping[int, object]) -> None:
        __tracebackhide__ = True
        update = self.update
        cleared = [key for key, state in update.grad_states.items() if states.get(key) != state]
        is_dropped = bool(cleared) and (update.origin is not None or not self._rates)
        may_have_moved = update.passes > 0 and (bool(cleared) or not self._rates)
        if update.optimizers:
            self.update = Update()
        elif update.is_judged or is_dropped or (may_have_moved and self._has_moved()):
            self._end_update()
        elif cleared and len(cleared) == len(update.grad_states):
            # Clearing `.grad` ends no step: a GAN's critic is cleared twice for each of its updates.
            self.update = Update()
        if self._alarms.ranks is not None:
            self._alarms.ranks.announce()

    def _after_pass(
        self, grads: Mapping[int, Tensor | None], forwards: list[ForwardCall], roots: Sequence[Any]
    ) -> None:
        __tracebackhide__ = True
        update = self.update
        update.add_pass(roots)
        update.norms |= measure(grads, update.scale)
        update.activations.add(forwards)
        if not update.is_judged:
            self._make_room_for(update)
        if self._alarms.ranks is not None:
            sums = [
                c.gradient_sum for forward in forwards for c in forward.calls if c.gradient_sum is not None
            ]
            update.own_gradient += sum(map(abs, sizes.fetch(sums))) / update.scale
        is_fault = not update.may_overflow or math.isnan(update.loss or 0.0)
        if update.nonfinite and is_fault and update.origin is None:
            self._find_origin(forwards, roots)
            # Other ranks have yet to hear of it, and would wait for this one in their next pass.
            if self._stops and self._alarms.ranks is None and not update.may_overflow:
                self.judge()

    def _after_trial(
        self, grads: Mapping[int, Tensor | None], forwards: list[ForwardCall], roots: Sequence[Any]
    ) -> None:
        __tracebackhide__ = True
        update = self.update
        nonfinite = {key: norm for key, norm in measure(grads, 1.0).items() if not math.isfinite(norm)}
        if nonfinite and not update.origin and self._step is not None and self._alarms.ranks is None:
            update.norms |= nonfinite
            self._find_origin(forwards, roots)
            self._raise_alarms(self._step.number)

    def _find_origin(self, forwards: Iterable[ForwardCall], roots: Sequence[Any]) -> None:
        known = self.layers.parameters
        nonfinite = {key: known[key][1] for key in self.update.nonfinite}
        if self._alarms.is_spoiled and not self._stops:  # there will be no alarm, and the search is slow
            self.update.origin = next(iter(nonfinite.values())), ""
        else:
            calls = [call for forward in forwards for call in forward.calls]
            self.update.origin = find_origin(nonfinite, calls, roots, known)

    def _continues_step(self, update: Update) -> bool:
        """Whether it is another optimiser's turn in the open step. Before one steps, that is a guess."""
        if (step := self._step) is None:
            return False
        if step.count is not None and step.count != self._count():
            return False
        stepped = step.stepped
        if update.stepped:
            return bool(stepped) and not update.stepped & stepped
        waiting = update.norms.keys() - stepped
        is_new = waiting.difference(*(earlier.norms for earlier in step.updates))
        # An optimiser that has not stepped yet is not known, so the step stays open for as long as it can.
        return bool(
            stepped and (waiting & self._rates.keys() or is_new or (waiting and not update.is_judged))
        )

    def _is_update_by_hand(self) -> bool:
        """Whether `update` counts although no optimiser has used it."""
        update = self.update
        if update.is_judged or not update.norms:
            return False
        return not self._rates or update.origin is not None or update.is_skipped or self._has_moved()

    def _has_moved(self) -> bool:
        """Whether the weights have changed since `update` began. An open step's change would hide it."""
        weights = self._weights if self._has_copy and self._step is None else None
        return weights is not None and any(weights.update_ratios().values())

    def _end_update(self) -> None:
        """End an update that no optimiser has used, and its step."""
        __tracebackhide__ = True
        try:
            self.judge()
        finally:
            self.update = Update()
            self._end_step()

    def _make_room_for(self, update: Update) -> None:
        """End the open step unless the update is part of it, and copy the weights for a new one."""
        has_ended = self._step is not None and not self._continues_step(update)
        if has_ended:
            self._end_step()
        if self._has_copy:
            return
        if self._weights is None or not self._weights.fits(self.layers.parameters):
            self._weights = None  # so that two copies are never held
            self._weights = Weights(self.layers.parameters)
        elif not has_ended:  # else the step's end has just copied them
            self._weights.remember()
        self._has_copy = True

    def _end_step(self) -> None:
        if (step := self._step) is not None:
            row = self._row(step, ends=True)
            self._step, self._has_copy = None, False
            self._history.append(row)
            self._alarms.stalls.add(row, self._rates)
            self._on_step()

    def _count(self) -> int | None:
        return self._counter() if self._counter else None

    def _row(self, step: _Step, ends: bool = False) -> Row:
        row, known = Row(step.number), self.layers.parameters
        unused: dict[int, float] = {}
        used: dict[int, float] = {}
        for update in step.updates:
            # A gradient that a parameter's own optimiser did not use is left out.
            unused |= {
                key: n for key, n in update.norms.items() if not (update.stepped and key in self._rates)
            }
            used |= {key: norm for key, norm in update.norms.items() if key in update.stepped}
            update.activations.fill(row)
            row.skipped |= update.is_skipped
        norms = sizes.by_layer((known[key][1], norm) for key, norm in (unused | used).items() if key in known)
        row.numbers["gradient_norm"] = dict.fromkeys(norms, math.nan) if row.skipped else norms
        row.numbers["update_ratio"] = self._weights.update_ratios(ends) if self._weights else {}
        if losses := [update.loss for update in step.updates if update.loss is not None]:
            row.loss = sum(losses) if math.isfinite(sum(losses)) else math.inf
        return row


def _marking_derivatives(roots: Sequence[Any], run: Callable[[], Any]) -> Any:
    __tracebackhide__ = True
    grads = run()
    with unobserved():
        mark_derivatives(roots, grads)
    return grads
