"""Two cuts that leave no broken path to find: a sample drawn without a graph, and nothing requiring grad."""

from collections import defaultdict
from collections.abc import Iterator

from nbtensor.common.elements import is_inexact
from nbtensor.findings import words
from nbtensor.findings.context import Context, is_trainable
from nbtensor.findings.finding import Finding
from nbtensor.findings.updates import behind
from nbtensor.recording import Op, Source, Value
from nbtensor.recording.op_facts import MOVES, base_name, named, operands

#: The draws behind `sample` of those distributions that also have `rsample`.
_CONTINUOUS_DRAWS = named("normal rand uniform exponential _standard_gamma _sample_dirichlet cauchy")


def sample_without_graph(context: Context) -> Iterator[Finding]:
    """A sample from a learned distribution goes into a trained layer, and no gradient goes back through it.

    Another term, such as a VAE's KL, still reaches the encoder. A policy gradient needs no path through its
    samples: it compares each with the distribution's mean, in `log_prob`.
    """
    draws = [op for op in context.recording.ops if base_name(op) in _CONTINUOUS_DRAWS and op.source]
    draws = [op for op in draws if not op.grad_enabled or op.differentiable]
    if not draws or not context.backward_calls:
        return
    lines: dict[Source | None, list[Op]] = defaultdict(list)
    for op in context.recording.ops:
        lines[op.source].append(op)
    attached = behind([root for call in context.backward_calls for root in call.roots])
    for source in dict.fromkeys(op.source for op in draws):
        made = {value for op in lines[source] for value in op.outputs}
        given = [value for op in lines[source] for value in operands(op) if value not in made]
        learned = [value for value in given if value.requires_grad and value.kind == "result"]
        readers = [op for op in _readers_past_moves(context, made) if op.source != source]
        readers = [op for op in readers if op.differentiable and not attached.isdisjoint(op.outputs)]
        if not learned or any(base_name(op) == "sub" for op in readers):
            continue
        layer = next((op for op in readers if any(map(is_trainable, op.inputs))), None)
        # Where no gradient at all reaches what made the distribution, `cut_graph` has said so.
        if layer and not attached.isdisjoint(value for value in behind(learned) if not is_trainable(value)):
            draw = next(op for op in draws if op.source == source)
            message = (
                f"{words.quote(source, 'sample')} draws without a gradient, so what {words.call(layer)} "
                f"makes of the sample never trains {words.names(learned)}."
            )
            fix = "Draw with `rsample()`, or as `mean + std * torch.randn_like(std)`."
            yield context.finding("cut", draw, message, fix, (*learned, draw, layer))


def _readers_past_moves(context: Context, values: set[Value]) -> list[Op]:
    readers, waiting = set[Op](), list(values)
    while waiting:
        for op in set(context.readers(waiting.pop())) - readers:
            readers.add(op)
            waiting += op.outputs if op.name in MOVES or op.name in ("cat", "concat") else []
    return sorted(readers, key=lambda op: op.index)


def nothing_requires_grad(context: Context) -> Iterator[Finding]:
    """`backward` fails because no tensor that the loss was computed from requires grad."""
    for run in context.whole_passes:
        if run.error is None or not run.roots or any(root.requires_grad for root in run.roots):
            continue
        made_from = sorted(behind(run.roots, past_cuts=True), key=lambda value: value.index)
        if any(value.requires_grad for value in made_from):
            continue
        starts = [v for v in made_from if is_inexact(v.dtype) and not (v.op and operands(v.op))]
        frozen = [value for value in made_from if value.kind == "parameter"]
        among = f": not {words.names(frozen or starts)}" if frozen or starts else ""
        message = (
            f"{words.quote(run.source, 'backward')} fails because nothing that {words.names(run.roots)} "
            f"is computed from requires grad{among}."
        )
        fix = (
            "Unfreeze the layers to train, with `requires_grad_()`, before the forward pass."
            if frozen
            else "Make the tensors to train with `requires_grad=True`, or as `nn.Parameter`s."
        )
        path = (*(frozen or starts), *run.roots)
        yield context.finding("cut", run.roots[0].op, message, fix, path, source=run.source)
