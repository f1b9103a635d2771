"""Tells numbers that were meant to leave the graph from those that were not."""

from collections import Counter

from nbtensor.findings.detours import Detour, Detours, Role
from nbtensor.findings.survey import Attempt, Survey
from nbtensor.findings.vocabulary import chain, is_variable
from nbtensor.recording import Value
from nbtensor.recording.op_facts import argument, base_name, operands


class Judge:
    def __init__(
        self, survey: Survey, attempt: Attempt, detours: Detours, starts: dict[Value, Value]
    ) -> None:
        self._survey, self._attempt, self._detours, self._starts = survey, attempt, detours, starts
        self._learning = [value for value in detours.attached if is_variable(value)]
        self._models = {_model(value) for value in self._learning}
        events = survey.recording.events
        read = {e.value for e in events if e.kind == "grad-read" and e.value and e.detail != "none"}
        self._read = {survey.tensor[value] for value in read} | (attempt.asked or set())
        self._wanted = survey.optimised if attempt.asked is None else attempt.asked

    def is_suspect(self, detour: Detour) -> bool:
        """The tests that take no search."""
        rejoining, given = detour.rejoining, detour.given
        tensor, made = self._survey.tensor[self._starts[given]], rejoining.value
        if rejoining.role is Role.WHOLE and not self._learning:
            return self._attempt.asked is None or tensor in self._wanted or not self._is_stray(tensor)
        if made is not None and is_variable(made):
            # Weights that were loaded or updated, or a new leaf whose own gradient is what was wanted.
            if is_variable(given) and (made.kind == "parameter" or not self._is_stray(tensor)):
                return False
            if self._survey.tensor[made] in self._read and tensor not in self._wanted and made.kind == "leaf":
                return False
        if not self._is_stray(tensor):
            return self._is_idle_term(detour)
        singled_out = self._attempt.asked is not None or self._survey.optimised
        return (tensor in self._wanted or not singled_out) and (rejoining.certain or detour.way != "no_grad")

    def rank(self, detour: Detour) -> tuple[object, ...]:
        rejoining = detour.rejoining
        stray = self._is_stray(self._survey.tensor[self._starts[detour.given]])
        discrete, when = detour.way == "discrete", detour.position
        return (
            not stray,
            not rejoining.certain,
            -rejoining.role,
            discrete,
            when if rejoining.certain else -when,
        )

    def is_fault(self, detour: Detour, victims: list[Value]) -> bool:
        role, way = detour.rejoining.role, detour.way
        if role is Role.WHOLE or not victims:
            return True
        if self._attempt.asked is not None:
            return role is not Role.TARGET or way != "no_grad"
        wanted = any(self._survey.tensor[value] in self._wanted for value in victims)
        bare = any(value.kind == "leaf" for value in victims)
        related = wanted or bare or any(_model(value) in self._models for value in victims)
        if not wanted and self._is_set_aside(victims):
            return False
        made = detour.rejoining.value
        if made is not None and is_variable(made) and self._learning == [made]:
            return True
        if role is Role.TERM and detour.rejoining.only:
            return related or way != "no_grad"
        if role is Role.FEED:
            # A model that is meant to be fixed runs under `no_grad` from its first layer on.
            fixed = way == "no_grad" and is_variable(detour.given)
            return wanted or ((related or not fixed) and not self._is_shown_to_critic(detour))
        if way == "no_grad" or not related:
            return False
        if role is Role.TARGET and not (wanted or bare):
            return False
        return role is Role.CHOICE or way == "discrete" or bare or not self._has_twin(victims, wanted)

    def _is_stray(self, tensor: Value) -> bool:
        return tensor not in self._survey.trained

    def _is_idle_term(self, detour: Detour) -> bool:
        """A scalar that is added to the loss and does nothing else, unless it corrects a smooth stand-in."""
        rejoining, given = detour.rejoining, detour.given
        if not (rejoining.role is Role.TERM and rejoining.only and rejoining.certain and rejoining.op):
            return False
        # What has a path of its own, or is a difference with what has, is half of an estimator.
        differences = given.op.inputs if given.op and base_name(given.op) == "sub" else []
        own_path = any(v in self._detours.attached and not is_variable(v) for v in (given, *differences))
        return (
            base_name(rejoining.op) != "sub"
            and not (own_path and given.shape.numel() == 1)
            and detour.way != "discrete"
        )

    def _is_set_aside(self, victims: list[Value]) -> bool:
        """Whether their modules were put in evaluation mode while others train."""
        members = self._survey.recording.modules
        owners = [members.get(value.name.rpartition(".")[0]) for value in victims]
        return all(owner and not owner.training for owner in owners) and any(
            m.training for m in members.values()
        )

    def _has_twin(self, victims: list[Value], wanted: bool) -> bool:
        """A lagging copy of a model has a trained parameter of the same shape for each of its own."""
        twins = (
            value for value in self._learning if not wanted or self._survey.tensor[value] in self._wanted
        )
        return Counter(value.shape for value in victims) <= Counter(value.shape for value in twins)

    def _is_shown_to_critic(self, detour: Detour) -> bool:
        """Whether the first trained layer to take the numbers also takes others that owe them nothing."""
        attached, tainted = self._detours.attached, set(chain(detour.given, self._detours.onward))
        start = self._starts[detour.given]
        tainted |= {value for value, leaf in self._starts.items() if leaf is start}
        weight = None
        for op in self._survey.recording.ops:
            inputs = operands(op)
            if not tainted.isdisjoint(inputs):
                joins = base_name(op) in ("cat", "concat", "vstack") and argument(op, 1, "dim", 0) == 0
                if weight is None and joins and not tainted.issuperset(inputs):
                    return True
                tainted.update(op.outputs)
                if weight is None and not attached.isdisjoint(op.outputs):
                    weight = next((v for v in inputs if is_variable(v) and v not in tainted), None)
        uses = self._survey.uses[weight] if weight else []
        return any(
            op.name in ("linear", "matmul", "embedding") or op.name.startswith("conv")
            for op in uses
            if tainted.isdisjoint(op.inputs) and not attached.isdisjoint(op.outputs)
        )


def _model(value: Value) -> str:
    return value.name.partition(".")[0] if value.kind == "parameter" else ""
