"""A model that runs in the wrong one of training and evaluation mode."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from nbtensor.findings import words
from nbtensor.findings.context import Context, is_trainable
from nbtensor.findings.finding import Finding
from nbtensor.findings.updates import ahead, behind, updates_of
from nbtensor.recording import Event, Group, Op, Pass, Value
from nbtensor.recording.op_facts import argument, base_name, enclosing, is_loss, named, operands

_COMPARISONS = named("eq ne sub")
#: Those whose `training` is True by default.
_DROPOUTS = named("dropout dropout1d dropout2d dropout3d")
_ATTENTION = "scaled_dot_product_attention"


def mode(context: Context) -> Iterator[Finding]:
    """A model is trained in evaluation mode, is validated in training mode, or has dropout that stays on.

    To freeze batch norm, a program puts those layers alone in evaluation mode. A momentum encoder or a
    generator may run in training mode without gradients, but its result goes into a loss that is trained on.
    """
    yield from _trained_in_eval(context)
    yield from _validated_in_training(context)
    yield from _dropout_left_on(context)


def _trained_in_eval(context: Context) -> Iterator[Finding]:
    calls = [event for event in context.recording.events if event.kind == "module"]
    if all(event.training is not False for event in calls):
        return
    updates = updates_of(context)
    for run in {run.source: run for run in updates.filled}.values():
        stepped = updates.stepped_with(run)
        layers = [op for op in context.steps(run) if op.module and _uses(context, op, stepped)]
        if not layers:
            continue
        models = {_outermost(op) for op in layers}
        ran = [call for model in models if model for call in _calls_in(context, model, calls)]
        if any(call.training is not False for call in ran):
            continue
        if off := _turned_off(context, run, ran, models, stepped):
            model = min(filter(None, models), key=lambda group: group.index)
            message = f"{words.quote(model.source, model.name)} is trained in evaluation mode, so {off}."
            fix = "Call `.train()` before each stretch of training, and again after each validation."
            yield context.finding("mode", layers[-1], message, fix, layers, source=model.source)


def _uses(context: Context, op: Op, tensors: set[Value]) -> bool:
    return any(value.kind == "parameter" and context.tensor_of[value] in tensors for value in op.inputs)


def _outermost(op: Op) -> Group | None:
    return next((group for group in reversed(enclosing(op)) if group.kind == "module"), None)


def _calls_in(context: Context, model: Group, calls: list[Event]) -> list[Event]:
    """The calls of this model and its modules, during this one call of it."""
    start, end = context.cached(_spans)[model]
    inside = (call for call in calls if f"{call.detail}.".startswith(f"{model.name}."))
    return [call for call in inside if start <= call.position <= end and not _is_next(call, model, end)]


def _is_next(call: Event, model: Group, end: int) -> bool:
    """At the position where a call ends, a last dropout belongs to it, and all else to the next call."""
    return call.position == end and not call.dropout_off


def _spans(context: Context) -> dict[Group | None, tuple[int, int]]:
    spans: dict[Group | None, tuple[int, int]] = {}
    for op, position in context.index.steps("forward").items():
        group = _outermost(op)
        spans[group] = spans.get(group, (position - 1,))[0], position
    return spans


def _turned_off(
    context: Context, run: Pass, ran: list[Event], models: set[Group | None], stepped: set[Value]
) -> str:
    """What evaluation mode changed, in words. Batch norm whose weights are not trained is frozen."""
    norms = [op for op in context.steps(run) if op.name == "batch_norm" and _outermost(op) in models]
    fixed = [op.module for op in norms if op.kwargs.get("training") is False and _uses(context, op, stepped)]
    dropouts = [call.detail for call in ran if call.dropout_off]
    # A call of `F.dropout` that does nothing is no op, so only an earlier call in training mode shows it.
    paths = {call.detail for call in ran}
    dropouts += [op.module for op in context.recording.ops if op.name == "dropout" and op.module in paths]
    if any(op.name == "dropout" and op.module in paths for op in context.steps(run)):
        dropouts = []
    effects = [f"the dropout of {words.names(dropouts)} is off"] if dropouts else []
    effects += [f"the statistics of {words.names(reversed(fixed))} stay as they are"] if fixed else []
    return " and ".join(effects)


def _validated_in_training(context: Context) -> Iterator[Finding]:
    calls: dict[Group, list[Op]] = defaultdict(list)
    for op in context.recording.ops:
        is_fed = op.name == "batch_norm" and any(value.kind == "buffer" for value in op.outputs)
        if is_fed and (model := _outermost(op)):
            calls[model].append(op)
    if not calls:
        return
    trained = behind([root for call in context.backward_calls for root in call.roots], past_cuts=True)
    training = [model for model, norms in calls.items() if norms[0].outputs[0] in trained]
    lines = {model.source for model in training}
    data = {value for model in training for value in _given(calls[model][0])}
    for model, norms in calls.items():
        op = norms[0]
        is_own = any(other.name == model.name for other in training)
        if model in training or (op.grad_enabled and (not is_own or model.source in lines)):
            continue
        if _given(op) and _given(op) <= data:
            continue  # the training batch again
        if any(is_trainable(value) for value in op.inputs) and _is_scored(context, op, is_own):
            message = (
                f"{words.quote(model.source, model.name)} is scored but not trained on, yet is in "
                f"training mode. So it changes the statistics of {words.names(n.module for n in norms)}."
            )
            fix = "Call `.eval()` before validation, and `.train()` after it. `no_grad` does not do that."
            yield context.finding("mode", op, message, fix, (op, *op.outputs), source=model.source)


def _given(norm: Op) -> set[Value]:
    """The tensors from outside the model that its first batch norm's input was made from."""
    found, waiting = set(), [norm.inputs[0]]
    while waiting:
        value = waiting.pop()
        if value.op is not None and value.op.module and value.kind == "result":
            waiting += [given for given in operands(value.op) if given.kind not in ("parameter", "buffer")]
        else:
            found.add(value)
    return found


def _is_scored(context: Context, norm: Op, is_trained: bool) -> bool:
    """Whether its result is compared with something, as in a loss, or is logged by a model in training."""
    results = ahead(context, {norm.outputs[0]})
    logged = (event.value for event in context.recording.events if event.detail in ("item", "tolist"))
    if is_trained and not results.isdisjoint(logged):
        return True
    readers = (op for value in results for op in context.readers(value))
    return any(
        (is_loss(op) or (base_name(op) in _COMPARISONS and not op.module))
        and not results.issuperset(op.inputs)
        for op in readers
    )


def _dropout_left_on(context: Context) -> Iterator[Finding]:
    """Torch's functions do not know the mode of the module that calls them."""
    calls = [event for event in context.recording.events if event.kind == "module"]
    if all(call.training is not False for call in calls):
        return
    calls.reverse()
    modes: dict[str, bool | None] = {}
    for op, position in context.index.steps("forward").items():
        while calls and calls[-1].position < position:
            call = calls.pop()
            modes[call.detail] = call.training
        if modes.get(op.module) is False and (fix := _dropout_fix(op)):
            called = words.quote(op.source, op.name)
            message = (
                f"{called} drops elements at random, though {words.code(op.module)} is in evaluation mode."
            )
            yield context.finding("mode", op, message, fix, (op, *op.outputs))


def _dropout_fix(op: Op) -> str:
    """Empty unless the op has dropout that the program has not asked to keep on."""
    if op.name == _ATTENTION and argument(op, 4, "dropout_p", 0):
        return "Pass `dropout_p=p if self.training else 0.0`."
    if op.name in _DROPOUTS and op.kind == "torch" and _has_default_training(op):
        return (
            "Pass `training=self.training` or, to keep it on, as Monte Carlo dropout does, `training=True`."
        )
    return ""


def _has_default_training(op: Op) -> bool:
    """Torch fills in its defaults before a tape sees the call, so only the source tells what was passed."""
    try:
        call = ast.parse(op.source.expression if op.source else "", mode="eval").body
    except SyntaxError:
        return False
    if not isinstance(call, ast.Call) or not ast.unparse(call.func).endswith(op.name):
        return False
    is_passed = len(call.args) > 2 or any(given.arg in ("training", None) for given in call.keywords)
    return not is_passed
