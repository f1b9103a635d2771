"""A worksheet's graph: with a numbered blank for each gradient, and filled in."""

from nbtensor.export.blocks import Block
from nbtensor.export.moment import Moment, Reading
from nbtensor.export.painter import Painter
from nbtensor.export.picture import Link
from nbtensor.export.worksheet.exercise import Exercise, too_large
from nbtensor.view.scene import build_scene
from nbtensor.view.schema import Scene, Value


class _Filled(Moment):
    """The end of the pass, with no step marked."""

    def __init__(self, painter: Painter, exercise: Exercise) -> None:
        super().__init__(exercise.recording, painter.picture, exercise.end)
        self.card = None


class _Blank(_Filled):
    """Shows nothing that the pass worked out."""

    def __init__(self, painter: Painter, exercise: Exercise) -> None:
        super().__init__(painter, exercise)
        self._questions = {value.index: number for number, value in enumerate(exercise.asked, 1)}
        self._given = {value.index for value in (*exercise.roots, *exercise.given)}

    def reading(self, value: Value, role: str) -> Reading:
        question = self._questions.get(value["index"])
        if role == "data" or (role == "gradient" and not question and value["index"] in self._given):
            return super().reading(value, role)
        return Reading(role, False, question=question)

    def is_reversed(self, link: Link) -> bool:
        return False


def graphs(exercise: Exercise, aspect: float) -> tuple[Block, Block]:
    """The blank one and the filled one, in one layout that suits a space of this width over height."""
    painter = Painter(exercise.recording, _scene(exercise), aspect)
    return painter.graph(_Blank(painter, exercise)), painter.graph(_Filled(painter, exercise))


def _scene(exercise: Exercise) -> Scene:
    """Just the exercise's ops and their inputs, with every fold around them open."""
    ops = {op.index for op in exercise.ops}
    opened = [*(f"op{index}" for index in ops), f"pass{exercise.run.index}"]
    scene = build_scene(exercise.recording, opened=opened, explain=())
    ids = {f"op{index}" for index in ops}
    if not ids <= {node["id"] for node in scene["nodes"]}:
        too_large("the ops of its first backward pass cannot all be drawn among its others")
    leaves = {node["id"] for node in scene["nodes"] if "op" not in node}
    ids |= leaves & {edge["source"] for edge in scene["edges"] if edge["target"] in ids}
    return {
        **scene,
        "nodes": [node for node in scene["nodes"] if node["id"] in ids],
        "folds": [fold for fold in scene["folds"] if any(fold["first"] <= op <= fold["last"] for op in ops)],
        "edges": [edge for edge in scene["edges"] if {edge["source"], edge["target"]} <= ids],
        "values": {key: {**value, "tangent": None} for key, value in scene["values"].items()},
    }
