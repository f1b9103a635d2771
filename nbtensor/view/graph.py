"""The nodes and edges of a scene."""

from collections import defaultdict

from nbtensor.common.words import shape_text, shorten
from nbtensor.recording import Contribution, Op, Recording, Value
from nbtensor.view.elements import Json
from nbtensor.view.folds import Fold, Outline
from nbtensor.view.folds.leaves import drawn_for
from nbtensor.view.labels import call_text, op_labels
from nbtensor.view.preview import PreviewTable
from nbtensor.view.timeline import Clock

_MAX_OUTPUTS = 16
_MOVERS = {"to", "cpu", "cuda", "xpu", "type", "type_as", "as_tensor", "asarray", "tensor"}


class Graph:
    """A node for each op, leaf and sealed fold that lies in the `held` folds, and the edges between them."""

    def __init__(self, recording: Recording, outline: Outline, held: set[Fold], clock: Clock) -> None:
        root, self._leaves = outline.root, outline.leaves
        self.nodes: dict[str, Json] = {}
        self.folds: list[Json] = []
        self.edges: dict[tuple[str, str, int | None], Json] = {}
        #: The values that some node shows.
        self.shown: set[Value] = set()
        #: By op index: the op's own node, or the sealed fold that hides it.
        self.places = [""] * len(recording.ops)
        self._recording, self._root, self._held, self._clock = recording, root, held, clock
        self._parents = [root] * len(recording.ops)
        self._users: defaultdict[Value, list[Op]] = defaultdict(list)
        self._roots = {value for run in recording.passes for value in run.roots}
        self._transfers = {op: way for op in recording.ops if (way := _transfer(op))}
        self._edge_of_use: dict[tuple[int, int], Json] = {}
        self._failed = {run.failed: run for run in recording.passes if run.failed}
        for op in recording.ops:
            for value in op.inputs:
                self._users[value].append(op)
        self._add_folds()
        self._add_edges()

    def is_sealed(self, op: Op) -> bool:
        return self.places[op.index].startswith("fold")

    def _add_folds(self) -> None:
        for fold in self._root.walk():
            for op in fold.children:
                if isinstance(op, Op):
                    self._parents[op.index] = fold
                    if fold in self._held:
                        self._add_op(op, fold)
            if fold.parent in self._held:
                self._add_fold(fold)

    def _add_fold(self, fold: Fold) -> None:
        ops = self._recording.ops[fold.first : fold.last + 1]
        if fold not in self._held:
            self.places[fold.first : fold.last + 1] = [fold.id] * len(ops)
        failed = next((op for op in ops if op.error), None)
        self.folds.append(
            {
                "id": fold.id,
                "parent": self._id(fold.parent),
                "kind": fold.kind,
                "title": _relative(fold.name, fold.parent),
                "type": _relative(fold.type, fold.parent),
                "first": fold.first,
                "last": fold.last,
                "at": self._clock.forward(ops[0]),
                "values": self._show([] if fold.kind == "optimizer" or failed else self._result(fold, ops)),
                "sealed": fold not in self._held,
                **({"failure": self._failure(failed)} if failed else {}),
                **({"count": fold.count} if fold.count else {}),
                **({"turn": fold.turn} if fold.turn else {}),
                **self._transfer(ops),
            }
        )

    def _result(self, fold: Fold, ops: list[Op]) -> list[Value]:
        """The last value that a fold hands on, if possible with a gradient. For a training step, its loss."""

        def rank(value: Value) -> tuple[bool, bool, bool]:
            users = self._users.get(value)
            handed_on = users is not None and users[-1].index > fold.last
            return (
                handed_on and value.kind == "result" and bool(value.gradients),
                value in self._roots,
                handed_on,
            )

        made = [value for op in reversed(ops) for value in op.outputs]
        return [max(made, key=rank)] if made else []

    def _transfer(self, ops: list[Op]) -> Json:
        ways = dict.fromkeys(self._transfers[op] for op in ops if op in self._transfers)
        return {"transfer": shorten(", ".join(ways))} if ways else {}

    def _add_op(self, op: Op, fold: Fold) -> None:
        label, constants = op_labels(op)
        title = op.outputs[0].name if op.outputs else (op.source and op.source.expression) or op.name
        # Inside torch's own modules, the nearest expression of the user's is the same for every op.
        if op.module and op.module != _module_path(fold) and not title.isidentifier():
            title = _relative(op.module, fold)
        is_leaf = not op.inputs and not op.error
        if is_leaf and op.outputs and op.outputs[0].requires_grad:
            label = "leaf"
        self.places[op.index] = f"op{op.index}"
        self.nodes[f"op{op.index}"] = {
            "id": f"op{op.index}",
            "parent": self._id(fold),
            "kind": "leaf" if is_leaf else "op",
            "op": op.index,
            "title": shorten(title),
            "label": label,
            "constants": "" if is_leaf else constants,
            "call": call_text(op),
            "at": self._clock.forward(op),
            "values": self._show(op.outputs[:_MAX_OUTPUTS]),
            "outputs": len(op.outputs),
            **({"failure": self._failure(op)} if op.error or op in self._failed else {}),
            **self._transfer([op]),
        }

    def _failure(self, op: Op) -> Json:
        shapes = [shape_text(value.shape) for value in op.inputs[:_MAX_OUTPUTS]]
        if op.error:
            return {"at": self._clock.forward(op), "error": shorten(op.error, 2000), "shapes": shapes}
        run = self._failed[op]
        steps = enumerate(self._recording.steps, 1)
        at = max(
            (position for position, step in steps if step.pass_index == run.index), default=self._clock.end
        )
        return {"at": at, "error": shorten(run.error or "", 2000), "shapes": shapes}

    def _leaf(self, value: Value, fold: Fold) -> str | None:
        """The node of a tensor from outside, if the scene holds the fold that it is drawn in."""
        node = f"value{value.index}-{fold.id}"
        if node in self.nodes:
            return node
        if fold not in self._held:
            return None
        self.nodes[node] = {
            "id": node,
            "parent": self._id(fold),
            "kind": "parameter" if value.kind in ("parameter", "buffer") else "leaf",
            "title": shorten(_relative(value.name, fold)),
            "label": "changed" if value.previous else value.kind,
            "constants": "",
            "at": self._appears(value),
            "values": self._show([value]),
            "outputs": 1,
        }
        return node

    def _appears(self, value: Value) -> int:
        """A leaf is there from the start, unless it may have come about later, as a `.grad` does."""
        users = self._users.get(value)
        used = self._clock.forward(users[0]) if users else 0
        after_backward = value.kind == "input" and used > self._clock.pass_start(0)
        return used if value.previous or after_backward else 0

    def _add_edges(self) -> None:
        for value in self._leaves.shared:
            self._leaf(value, self._root)
        for op in self._recording.ops:
            target, drawn = self.places[op.index], drawn_for(op)
            for position, value in enumerate(op.inputs):
                if value.op:
                    source: str | None = self.places[value.op.index]
                elif self._leaves.is_shared(value, op):
                    source = self._leaf(value, self._root)
                else:
                    source = self._leaf(value, self._parents[op.index]) if value in drawn else None
                if source is None and target in self.nodes:
                    self.nodes[target]["undrawn"] = self.nodes[target].get("undrawn", 0) + 1
                if source is None or source == target:
                    continue
                separate = source in self.nodes and target in self.nodes and len(op.inputs) <= _MAX_OUTPUTS
                edge = self.edges.setdefault(
                    (source, target, position if separate else None),
                    {"source": source, "target": target, "at": self._clock.forward(op), "flows": []},
                )
                edge["carries"] = edge.get("carries", False) or position in op.differentiable
                self._edge_of_use[op.index, position] = edge

    def add_flows(self, passes: set[int], previews: PreviewTable) -> None:
        """Notes on each edge when each pass went along it, and what with, if that was one contribution."""
        found: defaultdict[tuple[int, int], list[Contribution]] = defaultdict(list)
        receivers: dict[Contribution, Value] = {}
        for value in self._recording.values:
            for pass_index in passes.intersection(value.gradients):
                for part in value.gradients[pass_index].contributions:
                    receivers[part] = value
                    uses = part.positions or [i for i, used in enumerate(part.op.inputs) if used is value][:1]
                    for position in uses:
                        if edge := self._edge_of_use.get((part.op.index, position)):
                            found[id(edge), pass_index].append(part)
        edges = {id(edge): edge for edge in self.edges.values()}
        # Uses that torch merged have one contribution, whose number must not seem to arrive twice.
        labelled: set[Contribution] = set()
        for (edge_id, pass_index), parts in found.items():
            positions = [self._clock.backward(part.op, pass_index) for part in parts]
            flow = {"pass": pass_index, "first": min(positions), "last": max(positions)}
            if len(parts) == 1 and parts[0] not in labelled:
                labelled.add(parts[0])
                flow["glance"] = previews.add(parts[0].kept, receivers[parts[0]])
            edges[edge_id]["flows"].append(flow)
            edges[edge_id]["carries"] = True

    def _show(self, values: list[Value]) -> list[int]:
        self.shown.update(values)
        return [value.index for value in values]

    def _id(self, fold: Fold | None) -> str | None:
        return fold.id if fold and fold is not self._root else None


def _transfer(op: Op) -> str:
    """Such as "cpu → cuda:0". An op that only mixes a CPU scalar with tensors on a GPU moves nothing."""
    sources = op.inputs[1:2] if op.name == "copy_" else op.inputs[:1] if op.name in _MOVERS else []
    moved = sources and op.outputs and sources[0].device != op.outputs[0].device
    return f"{sources[0].device} → {op.outputs[0].device}" if moved else ""


def _module_path(fold: Fold | None) -> str:
    while fold and fold.kind != "module" and not fold.module:
        fold = fold.parent
    return "" if fold is None else fold.type if fold.module else fold.name


def _relative(path: str, fold: Fold | None) -> str:
    """A path without the part that the box around it already says."""
    outer = _module_path(fold)
    short = path.removeprefix(outer + ".") if outer else path
    # A bare number would not say which list of layers it is from.
    return f"{outer.rpartition('.')[2]}.{short}" if fold and fold.module and short[:1].isdigit() else short
