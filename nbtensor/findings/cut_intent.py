"""Guesses which cuts are mistakes, and which are deliberate, as that of a target network is."""

from collections import Counter

from nbtensor.findings.context import BackwardCall, Context, is_trainable
from nbtensor.findings.cut_search import Cut, CutSearch, Role
from nbtensor.findings.finding import follow
from nbtensor.findings.updates import behind
from nbtensor.recording import Value
from nbtensor.recording.op_facts import argument, base_name, operands


class CutIntent:
    """`starts` has a leaf for each value in the graph. `affected` are those left untrained by a cut."""

    def __init__(
        self, context: Context, call: BackwardCall, search: CutSearch, starts: dict[Value, Value]
    ) -> None:
        self._context, self._call, self._search, self._starts = context, call, search, starts
        self._learning = [value for value in search.attached if is_trainable(value)]
        self._models = {_model(value) for value in self._learning}
        events = context.recording.events
        read = {e.value for e in events if e.kind == "grad-read" and e.value and e.detail != "none"}
        self._read = {context.tensor_of[value] for value in read} | (call.asked or set())
        #: The tensors whose gradients the program wants: by naming them, or through an optimiser.
        self._wanted = context.optimised if call.asked is None else call.asked

    def is_candidate(self, cut: Cut) -> bool:
        """The cheap tests. Only the cuts that pass them are worth the walks that `is_fault` needs."""
        reentry, given = cut.reentry, cut.given
        tensor, made = self._context.tensor_of[self._starts[given]], reentry.value
        if reentry.role is Role.WHOLE and not self._learning:
            return self._call.asked is None or tensor in self._wanted or not self._is_untrained(tensor)
        if made is not None and is_trainable(made):
            # A new leaf is deliberate for weights that were loaded or updated, or if its `.grad` is read.
            if is_trainable(given) and (made.kind == "parameter" or not self._is_untrained(tensor)):
                return False
            is_read = made.kind == "leaf" and self._context.tensor_of[made] in self._read
            if is_read and tensor not in self._wanted:
                return False
        if not self._is_untrained(tensor):
            return self._is_constant_term(cut)
        if self.is_term_of_fixed_network(cut):
            return True
        singled_out = self._call.asked is not None or self._context.optimised
        return (tensor in self._wanted or not singled_out) and (reentry.certain or cut.way != "no_grad")

    def is_term_of_fixed_network(self, cut: Cut) -> bool:
        """Whether it is a constant term that a network which is not stepped made from one that is."""
        if not (self._wanted and self._is_constant_term(cut)):
            return False
        wanted = [
            v for v in behind([cut.given]) if is_trainable(v) and self._context.tensor_of[v] in self._wanted
        ]
        return bool(wanted) and not any(self._is_untrained(self._context.tensor_of[v]) for v in wanted)

    def rank(self, cut: Cut) -> tuple[object, ...]:
        """A sort key that puts the likeliest mistake first."""
        reentry = cut.reentry
        untrained = self._is_untrained(self._context.tensor_of[self._starts[cut.given]])
        when = cut.position if reentry.certain else -cut.position
        return not untrained, not reentry.certain, -reentry.role, cut.way == "discrete", when

    def is_fault(self, cut: Cut, affected: list[Value]) -> bool:
        role, way = cut.reentry.role, cut.way
        if role is Role.WHOLE or not affected:
            return True
        if self._call.asked is not None:
            return role is not Role.TARGET or way != "no_grad"
        wanted = any(self._context.tensor_of[value] in self._wanted for value in affected)
        outside_module = any(value.kind == "leaf" for value in affected)
        related = wanted or outside_module or any(_model(value) in self._models for value in affected)
        if not wanted and self._are_in_eval_mode(affected):
            return False
        made = cut.reentry.value
        if made is not None and is_trainable(made) and self._learning == [made]:
            return True
        if role is Role.TERM and cut.reentry.only:
            return related or way != "no_grad"
        if role is Role.FEED:
            # A model that is meant to be fixed runs under `no_grad` from its first layer on.
            fixed = way == "no_grad" and is_trainable(cut.given)
            return wanted or ((related or not fixed) and not self._goes_to_discriminator(cut))
        if way == "no_grad" or not related:
            return False
        if role is Role.TARGET and not (wanted or outside_module):
            return False
        if role is Role.CHOICE or way == "discrete" or outside_module:
            return True
        return not self._are_copy_of_model(affected, wanted)

    def _is_untrained(self, tensor: Value) -> bool:
        return tensor not in self._context.trained

    def _is_constant_term(self, cut: Cut) -> bool:
        """Whether it is a scalar that is added to the loss and does nothing else."""
        reentry, given = cut.reentry, cut.given
        if not (reentry.role is Role.TERM and reentry.only and reentry.certain and reentry.op):
            return False
        # In an estimator such as `soft + (hard - soft).detach()`, the gradient has another path.
        differences = given.op.inputs if given.op and base_name(given.op) == "sub" else []
        own_path = any(v in self._search.attached and not is_trainable(v) for v in (given, *differences))
        is_estimator = base_name(reentry.op) == "sub" or (own_path and given.shape.numel() == 1)
        return not is_estimator and cut.way != "discrete"

    def _are_in_eval_mode(self, affected: list[Value]) -> bool:
        """Whether their modules were put in evaluation mode while others train."""
        members = self._context.recording.modules
        owners = [members.get(value.name.rpartition(".")[0]) for value in affected]
        some_train = any(member.training for member in members.values())
        return some_train and all(owner and not owner.training for owner in owners)

    def _are_copy_of_model(self, affected: list[Value], wanted: bool) -> bool:
        """Whether each has a trained parameter of its shape, as in a target network or a moving average."""
        trained = (v for v in self._learning if not wanted or self._context.tensor_of[v] in self._wanted)
        return Counter(value.shape for value in affected) <= Counter(value.shape for value in trained)

    def _goes_to_discriminator(self, cut: Cut) -> bool:
        """Whether the first trained layer to take the numbers also takes unrelated ones, as in a GAN.

        The real examples may have a loss and a call of `backward` of their own.
        """
        attached, derived = self._search.attached, set(follow(cut.given, self._search.onward))
        start = self._starts[cut.given]
        derived |= {value for value, leaf in self._starts.items() if leaf is start}
        weight = None
        for op in self._context.recording.ops:
            inputs = operands(op)
            if not derived.isdisjoint(inputs):
                joins = base_name(op) in ("cat", "concat", "vstack") and argument(op, 1, "dim", 0) == 0
                if weight is None and joins and not derived.issuperset(inputs):
                    return True
                derived.update(op.outputs)
                if weight is None and not attached.isdisjoint(op.outputs):
                    weight = next((v for v in inputs if is_trainable(v) and v not in derived), None)
        uses = self._context.readers(weight) if weight else []
        others = (call for call in self._context.backward_calls if call.source != self._call.source)
        in_losses = attached | behind([root for call in others for root in call.roots])
        return any(
            op.name in ("linear", "matmul", "embedding") or op.name.startswith("conv")
            for op in uses
            if derived.isdisjoint(op.inputs) and not in_losses.isdisjoint(op.outputs)
        )


def _model(value: Value) -> str:
    """The variable that holds a parameter's model."""
    return value.name.partition(".")[0] if value.kind == "parameter" else ""
