"""Checks each update for alarms, after its backward passes and before the weights move."""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping

from nbtensor.capture import user_depth
from nbtensor.monitoring import sizes
from nbtensor.monitoring.history import Alarm
from nbtensor.monitoring.layers import Layers
from nbtensor.monitoring.origin import in_weights
from nbtensor.monitoring.ranks import Ranks, Report, shard_count, standing_out, whole_norm
from nbtensor.monitoring.spikes import Spikes
from nbtensor.monitoring.stalls import Stalls
from nbtensor.monitoring.updates import Update

_PARTIAL = (
    "This model is sharded, and some of its ranks have no monitor, so its gradients are not measured. "
    "Use nt.monitor on every rank."
)


class Alarms:
    def __init__(self, layers: Layers, stops: bool) -> None:
        """With `stops`, every update that is not finite has an alarm, so that each can be stopped."""
        self._layers, self._stops = layers, stops
        self.stalls = Stalls(layers)
        self.ranks: Ranks | None = None
        #: By the layers that an optimiser trains. A GAN's two updates each have a level of their own.
        self._spikes: dict[frozenset[str], Spikes] = defaultdict(Spikes)
        #: Whether the last update was not finite. Such updates in a row give one alarm.
        self.is_spoiled = False
        self._has_been_spoiled = False

    def judge(self, update: Update, step: int, rates: Mapping[int, float | None]) -> list[Alarm]:
        """Under torch.distributed, this also makes the update's loss and norms those of all the ranks."""
        reports = self._share(update)
        was_spoiled = self.is_spoiled
        # A scaled loss may overflow by itself, but does not become NaN.
        loss = update.loss or 0.0
        is_bad_loss = math.isnan(loss) or (math.isinf(loss) and not update.may_overflow)
        self.is_spoiled = is_bad_loss or (bool(update.nonfinite) and not update.may_overflow)
        if self.is_spoiled:
            is_known = was_spoiled or (self._has_been_spoiled and in_weights(self._layers.parameters))
            self._has_been_spoiled = True
            return [] if is_known and not self._stops else [self._nonfinite(update, step, reports)]
        if update.is_skipped:
            return []
        found = [self._spike(update, step, reports)]
        if stalled := self.stalls.judge(rates):
            found.append(Alarm(step, "stalled", stalled[0], f"step {step}: {stalled[1]}"))
        return [alarm for alarm in found if alarm is not None]

    def _share(self, update: Update) -> dict[int, Report]:
        if self.ranks is None:
            return {}
        parameters = self._layers.parameters
        sharded = {key: tensor for key, (tensor, _) in parameters.items() if shard_count(tensor) > 1}
        own = {
            "loss": update.loss,
            "gradient": update.own_gradient,
            "origin": update.origin,
            "parts": [update.norms.get(key) for key in sharded],
        }
        reports = self.ranks.exchange(own)
        if losses := [report["loss"] for report in reports.values() if report["loss"] is not None]:
            update.loss = sum(losses) / len(losses)
        is_whole = len(reports) == len(self.ranks.members)
        if sharded and not is_whole:
            warnings.warn(_PARTIAL, RuntimeWarning, stacklevel=user_depth())
        for at, (key, tensor) in enumerate(sharded.items()):
            if is_whole and key in update.norms:
                update.norms[key] = whole_norm(
                    tensor, [report["parts"][at] or 0.0 for report in reports.values()]
                )
            elif math.isfinite(update.norms.get(key, 0.0)):
                update.norms.pop(key, None)
        return reports

    def _nonfinite(self, update: Update, step: int, reports: Mapping[int, Report]) -> Alarm:
        rank = _rank_at_fault(reports, "loss", "gradient", only_nonfinite=True)
        origins = [report["origin"] for report in reports.values()]
        origin = (
            (None if rank is None else reports[rank]["origin"])
            or update.origin
            or next(filter(None, origins), None)
        )
        if spoiled := [update.norms[key] for key in update.nonfinite]:
            what = f"a gradient became {'NaN' if any(map(math.isnan, spoiled)) else 'infinite'}"
        else:
            what = f"the loss became {'NaN' if math.isnan(update.loss or 0.0) else 'infinite'}"
        layer, cause = origin or in_weights(self._layers.parameters) or self._without_origin(update)
        return Alarm(step, "nonfinite", layer, f"step {step}{_on(rank)}: {what}. {cause}", rank)

    def _without_origin(self, update: Update) -> tuple[str, str]:
        layers = [self._layers.parameters[key][1] for key in update.nonfinite or update.norms]
        last = layers[-1] if layers else ""
        if update.nonfinite:
            return last, f"Layer `{last}` had it when the optimiser was called, not after a backward pass."
        return last, "The gradients are still finite."

    def _spike(self, update: Update, step: int, reports: Mapping[int, Report]) -> Alarm | None:
        parameters = self._layers.parameters
        norms = sizes.by_layer(
            (parameters[key][1], n) for key, n in update.norms.items() if key in parameters
        )
        if not norms:
            return None
        spikes = self._spikes[frozenset(parameters[key][1] for key in update.stepped)]
        if (spike := spikes.judge(math.nan if update.loss is None else update.loss, norms)) is None:
            return None
        rank = _rank_at_fault(reports, *(("loss", "gradient") if spike.in_loss else ("gradient", "loss")))
        if len(reports) == 1 and spike.in_loss:  # the loss is that of the one rank with a monitor
            (rank,) = reports
        return Alarm(step, "spike", spike.layer, f"step {step}{_on(rank)}: {spike.words}", rank)


def _rank_at_fault(reports: Mapping[int, Report], *measures: str, only_nonfinite: bool = False) -> int | None:
    for measure in measures:
        numbers = {rank: report[measure] for rank, report in reports.items() if report[measure] is not None}
        rank = standing_out(numbers)
        if rank is not None and not (only_nonfinite and math.isfinite(numbers[rank])):
            return rank
    return None


def _on(rank: int | None) -> str:
    return "" if rank is None else f" on rank {rank}"
