"""The nodes and edges of a scene."""

from collections import defaultdict

from nbtensor.common.words import shape_text, shorten
from nbtensor.recording import Contribution, Op, Recording, Value
from nbtensor.recording.graph import is_uninitialised, uninitialised_text
from nbtensor.recording.index import index_of
from nbtensor.recording.lookup import main_output
from nbtensor.recording.op_facts import TRANSFERS
from nbtensor.recording.turns import SUBSCRIPTS, turn_name
from nbtensor.view import schema
from nbtensor.view.folds import Fold, Outline
from nbtensor.view.folds.leaves import drawn_for, is_weight_of
from nbtensor.view.labels import call_text, op_labels
from nbtensor.view.preview import PreviewTable

_MAX_OUTPUTS = 16


class Graph:
    """A node for each op, leaf and sealed fold that lies in the `held` folds, and the edges between them."""

    def __init__(
        self, recording: Recording, outline: Outline, held: set[Fold], transfers: dict[Op, str]
    ) -> None:
        self.nodes: dict[str, schema.Node] = {}
        self.folds: list[schema.Fold] = []
        self.edges: dict[tuple[str, str, int | None], schema.Edge] = {}
        #: The values that some node shows.
        self.shown: set[Value] = set()
        #: By op index: the op's own node, or the sealed fold that hides it.
        self.places = [""] * len(recording.ops)
        self.index = index_of(recording)
        self._recording, self._held, self._transfers = recording, held, transfers
        self._root, self._leaves = outline.root, outline.leaves
        #: By id, each fold and each op's node: the fold that directly holds it.
        self._around: dict[str, Fold] = {}
        #: The updates and constructors that have their edge, and the folds that they lie in.
        self._linked: set[tuple[str, Fold]] = set()
        self._roots = {value for run in recording.passes for value in run.roots}
        self._edge_of_use: dict[tuple[Op, int], schema.Edge] = {}
        self._failed = {run.failed: run for run in recording.passes if run.failed}
        # Outermost first, since the viewer expects a fold's parent before the fold.
        for fold in sorted(held, key=lambda fold: (fold.level, fold.first)):
            for child in outline.children(fold):
                self._add_op(child, fold) if isinstance(child, Op) else self._add_fold(child, fold)
        self._add_edges()

    def is_sealed(self, op: Op) -> bool:
        return self.places[op.index].startswith("fold")

    def _add_fold(self, fold: Fold, parent: Fold) -> None:
        self._around[fold.id] = parent
        ops = self._recording.ops[fold.first : fold.last + 1]
        if fold not in self._held:
            self.places[fold.first : fold.last + 1] = [fold.id] * len(ops)
        failed = next((op for op in ops if op.error), None)
        described: schema.Fold = {
            "id": fold.id,
            "parent": self._id(fold.parent),
            "kind": fold.kind,
            "title": _relative(fold.name, fold.parent),
            "type": _relative(fold.type, fold.parent),
            "first": fold.first,
            "last": fold.last,
            "at": self.index.position(ops[0]),
            "values": self._show([] if failed else self._result(fold, ops)),
            "sealed": fold not in self._held,
        }
        if fold.group and fold.group.kind == "module":
            described["path"] = shorten(fold.group.name)
        if fold.count:
            described["count"] = fold.count
        if fold.turn:
            described["turn"] = fold.turn
        self._add_marks(described, ops, failed)
        self.folds.append(described)

    def _result(self, fold: Fold, ops: list[Op]) -> list[Value]:
        """A module's main output. Else its last value for later ops, best with a gradient, or its loss."""
        if fold.kind == "optimizer" or fold.bookkeeping:
            return []
        main = fold.group and main_output(fold.group)
        if main and (main.op is None or main.op.index <= fold.last):
            return [main]

        def rank(value: Value) -> tuple[bool, bool, bool]:
            users = self.index.users[value]
            is_used_later = bool(users) and users[-1].index > fold.last
            return (
                is_used_later and value.kind == "result" and bool(value.gradients),
                value in self._roots,
                is_used_later,
            )

        made = [value for op in reversed(ops) for value in op.outputs]
        return [max(made, key=rank)] if made else []

    def _add_marks(self, item: schema.Item, ops: list[Op], failed: Op | None) -> None:
        if failed:
            item["failure"] = self._failure(failed)
        if ways := dict.fromkeys(filter(None, map(self._transfers.get, ops))):
            item["transfer"] = shorten(", ".join(ways))

    def _add_op(self, op: Op, fold: Fold) -> None:
        label, constants = op_labels(op)
        title = turn_name(op.outputs[0]) if op.outputs else (op.source and op.source.expression) or op.name
        # Inside torch's own modules, the nearest expression of the user's is the same for every op.
        is_variable = title.rstrip(SUBSCRIPTS).isidentifier()
        if op.module and op.module != _module_path(fold) and not is_variable:
            title = _relative(op.module, fold)
        is_leaf = not op.inputs and not op.error
        if is_leaf and op.outputs and op.outputs[0].requires_grad:
            label = "leaf"
        self.places[op.index] = f"op{op.index}"
        self._around[f"op{op.index}"] = fold
        node: schema.Node = {
            "id": f"op{op.index}",
            "parent": self._id(fold),
            "kind": "leaf" if is_leaf else "op",
            "op": op.index,
            "title": shorten(title),
            "label": label,
            "constants": "" if is_leaf else constants,
            "call": call_text(op),
            "at": self.index.position(op),
            "values": self._show(op.outputs[:_MAX_OUTPUTS]),
            "outputs": len(op.outputs),
        }
        if op.module and op.module != _module_path(fold):
            node["path"] = shorten(op.module)
        self.nodes[node["id"]] = _with_unwritten(node, op.outputs[:_MAX_OUTPUTS])
        self._add_marks(node, [op], op if op.error or op in self._failed else None)

    def _failure(self, op: Op) -> schema.Failure:
        shapes = [shape_text(value.shape) for value in op.inputs[:_MAX_OUTPUTS]]
        if op.error:
            return {"at": self.index.position(op), "error": shorten(op.error, 2000), "shapes": shapes}
        run = self._failed[op]
        at = max(self.index.steps("backward", run.index).values(), default=len(self._recording.steps))
        return {"at": at, "error": shorten(run.error or "", 2000), "shapes": shapes}

    def _leaf(self, value: Value, fold: Fold, user: Op | None = None) -> str:
        """The node of a tensor from outside, or of a weight, as it is drawn in this fold."""
        node = f"value{value.index}-{fold.id}"
        if node in self.nodes:
            return node
        described: schema.Node = {
            "id": node,
            "parent": self._id(fold),
            "kind": "parameter" if value.kind in ("parameter", "buffer") else "leaf",
            "title": shorten(_relative(turn_name(value), fold)),
            "label": "changed" if value.previous and not value.op else value.kind,
            "constants": "",
            "at": self.index.position(user) if value.op else self._appears(value),
            "values": self._show([value]),
            "outputs": 1,
        }
        self.nodes[node] = _with_unwritten(described, [value])
        return node

    def _appears(self, value: Value) -> int:
        """A leaf is there from the start, unless it may have come about later, as a `.grad` does."""
        users = self.index.users[value]
        used = self.index.position(users[0]) if users else 0
        after_backward = value.kind == "input" and used > self.index.position(None, "backward", 0)
        return used if value.previous or after_backward else 0

    def _add_edges(self) -> None:
        for value in self._leaves.shared:
            self._leaf(value, self._root)
        for op in self._recording.ops:
            target = self.places[op.index]
            fold = self._around[target] if target in self.nodes else None
            drawn = drawn_for(op) if fold else ()
            for position, value in enumerate(op.inputs):
                maker = value.op and self.places[value.op.index]
                if maker and (value.kind == "result" or not self._needs_own_card(value, op, maker)):
                    source: str | None = maker
                elif self._leaves.is_shared(value, op):
                    source = self._leaf(value, self._root)
                else:
                    source = self._leaf(value, fold, op) if fold and value in drawn else None
                    if maker:
                        self._link_update(maker, op)
                if source is None and target in self.nodes:
                    self.nodes[target]["undrawn"] = self.nodes[target].get("undrawn", 0) + 1
                if source is None or source == target:
                    continue
                separate = source in self.nodes and target in self.nodes and len(op.inputs) <= _MAX_OUTPUTS
                edge = self.edges.setdefault(
                    (source, target, position if separate else None),
                    {
                        "source": source,
                        "target": target,
                        "at": self.index.position(op),
                        "carries": False,
                        "flows": [],
                    },
                )
                edge["carries"] |= position in op.differentiable
                self._edge_of_use[op, position] = edge

    def _needs_own_card(self, value: Value, op: Op, maker: str) -> bool:
        """Whether it is a weight whose update or constructor is not drawn right beside the op."""
        if not is_weight_of(value, op) or maker == (user := self.places[op.index]):
            return False
        return maker not in self.nodes or self._around[maker] is not self._around[user]

    def _link_update(self, maker: str, op: Op) -> None:
        """One edge stands for all the weights that an update hands on. It goes to the first op to use one."""
        part, around = maker, self._around[maker]
        while around.last < op.index:
            part, around = around.id, self._around[around.id]
        if (part, around) not in self._linked:
            self._linked.add((part, around))
            user, at = self.places[op.index], self.index.position(op)
            edge: schema.Edge = {"source": maker, "target": user, "at": at, "carries": False, "flows": []}
            self.edges.setdefault((maker, user, None), edge)

    def add_flows(self, passes: set[int], previews: PreviewTable) -> None:
        """Notes on each edge when each pass went along it, and what with, if that was one contribution."""
        found: defaultdict[tuple[int, int], list[tuple[Value, Contribution]]] = defaultdict(list)
        for pass_index in sorted(passes):
            for value in self.index.reached(pass_index):
                for part in value.gradients[pass_index].contributions:
                    uses = part.positions or [i for i, used in enumerate(part.op.inputs) if used is value][:1]
                    for position in uses:
                        if edge := self._edge_of_use.get((part.op, position)):
                            found[id(edge), pass_index].append((value, part))
        edges = {id(edge): edge for edge in self.edges.values()}
        # Uses that torch merged have one contribution, whose number must not seem to arrive twice.
        labelled: set[Contribution] = set()
        for (edge_id, pass_index), parts in found.items():
            positions = [self.index.position(part.op, "backward", pass_index) for _, part in parts]
            flow: schema.Flow = {"pass": pass_index, "first": min(positions), "last": max(positions)}
            value, part = parts[0]
            if len(parts) == 1 and part not in labelled:
                labelled.add(part)
                flow["glance"] = previews.add(part.kept, value)
            edges[edge_id]["flows"].append(flow)
            edges[edge_id]["carries"] = True

    def _show(self, values: list[Value]) -> list[int]:
        self.shown.update(values)
        return [value.index for value in values]

    def _id(self, fold: Fold | None) -> str | None:
        return fold.id if fold and fold is not self._root else None


def transfers(recording: Recording) -> dict[Op, str]:
    """Such as "cpu → cuda:0". An op that only mixes a CPU scalar with tensors on a GPU moves nothing."""
    found = {}
    for op in recording.ops:
        sources = op.inputs[1:2] if op.name == "copy_" else op.inputs[:1] if op.name in TRANSFERS else []
        if sources and op.outputs and sources[0].device != op.outputs[0].device:
            found[op] = f"{sources[0].device} → {op.outputs[0].device}"
    return found


def _with_unwritten(node: schema.Node, values: list[Value]) -> schema.Node:
    """Say on the card and in the inspector that some of the zeros drawn are not the tensor's own."""
    if value := next((v for v in values if v.uninitialised and not is_uninitialised(v)), None):
        remark = (
            uninitialised_text(value) if value is values[0] else f"{value.name}: {uninitialised_text(value)}"
        )
        node["constants"] = ", ".join(filter(None, (remark, node["constants"])))
        node["call"] = f"{node.get('call', value.name)}  # {remark}"
    return node


def _module_path(fold: Fold | None) -> str:
    while fold and fold.kind != "module" and not fold.module:
        fold = fold.parent
    return "" if fold is None else fold.type if fold.module else fold.name


def _relative(path: str, fold: Fold | None) -> str:
    """A path without the part that the box around it already says."""
    outer = _module_path(fold)
    short = path.removeprefix(outer + ".") if outer else path
    # A bare number would not say which list of layers it is from.
    names = outer.split(".") if short != path else []
    while names and short[:1].isdigit():
        short = f"{names.pop()}.{short}"
    return short
