"""What a worksheet gives and what it asks, or why a tape makes none."""

from collections.abc import Iterable
from typing import NoReturn

from torch import Tensor

from nbtensor.common.elements import dense, readable, why_unreadable
from nbtensor.common.reduced_code import GAP, ReducedCode
from nbtensor.common.words import shape_text
from nbtensor.explain.agreement import agrees, precision
from nbtensor.recording import Op, Recording, Value
from nbtensor.recording.graph import is_uninitialised
from nbtensor.recording.shared_source import shared_source
from nbtensor.recording.turns import turn_name
from nbtensor.view.sources import library_files

#: Past these, nobody would work it by hand, and the graph would be too small to read.
MAX_OPS, MAX_ELEMENTS, MAX_BLANKS = 60, 100, 1000
#: These are random only through a rate of dropout, which is their first float.
_WITH_DROPOUT = (
    "rnn_tanh",
    "rnn_relu",
    "lstm",
    "gru",
    "scaled_dot_product_attention",
    "multi_head_attention_forward",
)


class Exercise:
    """A tape's first backward pass, and the ops that lead to where it starts.

    Any other op is left out. One that updates a weight, or checks a gradient, would give an answer away.
    """

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        first = next((step.pass_index for step in recording.steps if step.phase == "backward"), None)
        if first is None:
            raise ValueError(
                "A worksheet asks for gradients, and no backward pass went through this tape's ops. "
                "Call .backward() on a result first."
            )
        self.run = recording.passes[first]
        positions = {
            step.op: at
            for at, step in enumerate(recording.steps, 1)
            if step.phase == "backward" and step.pass_index == first
        }
        #: The position on the timeline at which the pass is over.
        self.end = max(positions.values())
        self.ops = _leading_to([*positions, *(root.op for root in self.run.roots if root.op)])
        self.values = list(dict.fromkeys(value for op in self.ops for value in (*op.inputs, *op.outputs)))
        self.inputs = [value for value in self.values if value.op is None]
        reached = [value for value in self.values if first in value.gradients]
        last = {value: parts[-1] for value in reached if (parts := value.gradients[first].contributions)}
        #: The values that the pass sent something to, in the order that it completes their gradients.
        self.steps = sorted(last, key=lambda value: (positions.get(last[value].op, 0), last[value].positions))
        self.roots = [value for value in reached if value in self.run.roots]
        self._check()
        #: The values whose gradients no student could work out from the page, each with the reason.
        self.given = {value: why for value in self.steps if (why := self._why_given(value))}
        self.asked = [value for value in self.steps if value not in self.given]
        if not self.asked:
            why = next(iter(self.given.values()), "no op sent one back")
            raise ValueError(f"This tape has no gradient that could be worked out on a worksheet: {why}.")

    def gradient(self, value: Value) -> Tensor:
        return _numbers(value.gradients[self.run.index].total, value)

    def data(self, value: Value) -> Tensor | None:
        return None if is_uninitialised(value) else _numbers(value.data, value)

    def seed(self, root: Value) -> Tensor:
        """What the pass started from. A root that leads to another root gets contributions too."""
        parts = root.gradients[self.run.index].contributions
        return self.gradient(root) - sum(_numbers(part.data, root) for part in parts)

    def users(self, value: Value) -> list[Op]:
        return list(dict.fromkeys(part.op for part in value.gradients[self.run.index].contributions))

    def code(self) -> list[list[str]]:
        """By file, the statements that ran these ops and the pass. Comments may hold answers, and are cut."""
        shared, libraries = shared_source(self.recording), library_files(self.recording)
        wanted: dict[str, list[tuple[int, int]]] = {}
        for source in [*(one for op in self.ops for one in (op.source, *op.callers)), self.run.source]:
            if source is not None and source.file not in libraries:
                wanted.setdefault(source.file, []).append((source.line, shared.source(source).column))
        files = (ReducedCode(shared.lines(file), places).lines for file, places in wanted.items())
        return list(
            filter(None, ([line for line in lines if line.strip() not in ("", GAP)] for lines in files))
        )

    def _why_given(self, value: Value) -> str | None:
        for op in self.users(value):
            if op.kind != "torch" or op.overridden:
                return f"{op.name} has a backward of its own"
            if _hides_a_draw(op):
                return f"it can depend on what {op.name} drew at random"
            if any(result.edited for result in op.outputs):
                return f"the result of {op.name} was edited"
        parts = [_numbers(part.data, value) for part in value.gradients[self.run.index].contributions]
        if value in self.roots or agrees(
            sum(parts[1:], parts[0]), self.gradient(value), parts, precision(value)
        ):
            return None
        return "a hook, an edit or a use outside this program changed it"

    def _check(self) -> None:
        if self.run.error or any(value.gradients[self.run.index].partial for value in self.steps):
            raise ValueError("A worksheet needs a whole backward pass, and this tape's first did not finish.")
        if self.recording.is_cut and self.run.source is None and not self.roots:
            raise ValueError("Recording stopped at max_ops, before the loss. Raise max_ops.")
        if len(self.ops) > MAX_OPS:
            too_large(f"its backward pass needs {len(self.ops):,} ops, and the limit is {MAX_OPS}")
        for value in self.values:
            if value.shape.numel() > MAX_ELEMENTS:
                size = shape_text(value.shape)
                too_large(f"{turn_name(value)} is {size}, and the limit is {MAX_ELEMENTS} elements")
        if (blanks := sum(value.shape.numel() for value in self.steps)) > MAX_BLANKS:
            too_large(f"it has {blanks:,} numbers to work out, and the limit is {MAX_BLANKS:,}")


def too_large(why: str) -> NoReturn:
    raise ValueError(
        f"This tape is too large for a worksheet: {why}. "
        'Record a smaller example, or make slides with tape.export(path, step="all", explain=True).'
    )


def _hides_a_draw(op: Op) -> bool:
    """Whether its backward can depend on random numbers that its inputs and its result do not show."""
    if op.random_state is None or op.kwargs.get("training") is False:
        return False
    if op.name.startswith("dropout"):  # its result shows the mask, except where its input was 0
        return not _numbers(op.inputs[0].data, op.inputs[0]).all()
    if op.name in _WITH_DROPOUT:
        rates = (argument for argument in op.args if isinstance(argument, float))
        return bool(op.kwargs.get("dropout_p", next(rates, 0)))
    return True


def _leading_to(last: Iterable[Op]) -> list[Op]:
    """These ops, and all that their inputs came from, in the order that they ran."""
    found, waiting = set(), list(last)
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += (value.op for value in op.inputs if value.op)
    return sorted(found, key=lambda op: op.index)


def _numbers(tensor: Tensor | None, value: Value) -> Tensor:
    if tensor is None or why_unreadable(tensor) not in (None, "empty"):
        raise ValueError(
            f"A worksheet needs every number, and this tape lacks those of {turn_name(value)}. "
            "Record it with nt.GradientTape, on real tensors and with a larger max_bytes."
        )
    return dense(readable(tensor)).cpu()
