"""Slides of 16 : 9, each with the graph at one step and that step's chain rule under it."""

import math

from nbtensor.export.blocks import Block
from nbtensor.export.layout import SLIDE_ASPECT
from nbtensor.export.painter import Painter, caption
from nbtensor.export.rule_panel import rule_panel
from nbtensor.export.shapes import RULE, Drawing, Paint, Polygon, Shape, moved
from nbtensor.recording import Recording, Step
from nbtensor.view.explanations import Explainer
from nbtensor.view.schema import Explanation, Scene

_WIDTH, _HEIGHT, _SIDE, _TOP, _FOOT, _GAP = 1280, 720, 32, 62, 20, 14
_ROOM, _BODY = _WIDTH - 2 * _SIDE, _HEIGHT - _TOP - _FOOT - _GAP
#: The graph's height on most slides, and the least that a long rule leaves it.
_GRAPH, _MIN_GRAPH = 390, 130
_CAPTION_SCALE, _MAX_GRAPH_SCALE = 4 / 3, 1.4
#: A rule has the first of these sizes at which it fits under the graph. If none does, the graph is shrunk.
_RULE_SCALES = (1.35, 1.15, 1, 0.87, 0.75)


class Slides:
    """A slide does not depend on which others are drawn, so one can be exported again by itself."""

    def __init__(self, recording: Recording, scene: Scene, explainer: Explainer) -> None:
        self._painter, self._explainer = Painter(recording, scene, _ROOM / _GRAPH), explainer

    def draw(self, position: int) -> Drawing:
        moment = self._painter.moment(position)
        graph = self._painter.graph(moment).scaled(_MAX_GRAPH_SCALE).within(_ROOM, _GRAPH)
        # A large graph gets a large slide, so that a PNG has the pixels to zoom in on it.
        zoom = math.ceil(max(1, 0.5 / graph.scale))
        shapes = [moved(one, 0, 0, _CAPTION_SCALE) for one in caption(moment, _WIDTH / _CAPTION_SCALE)]
        shapes += self._body(graph, position)
        width = _WIDTH * zoom
        return Drawing(
            width, round(width / SLIDE_ASPECT), moment.caption, [moved(one, 0, 0, zoom) for one in shapes]
        )

    def _body(self, graph: Block, position: int) -> list[Shape]:
        rule = Block(0, 0)
        if position:
            rule = self._rule(self._painter.recording.steps[position - 1], _BODY - graph.height)
        graph = graph.within(_ROOM, max(_MIN_GRAPH, _BODY - rule.height))
        y = _TOP + graph.height
        return [
            *graph.shapes((_WIDTH - graph.width) / 2, _TOP),
            Polygon([(_SIDE, y), (_WIDTH - _SIDE, y)], Paint(stroke=RULE)),
            *rule.within(_ROOM, _BODY - graph.height).shapes(_SIDE, y + _GAP),
        ]

    def _rule(self, step: Step, height: float) -> Block:
        explanation = self._explained(step)
        for scale in _RULE_SCALES:
            rule = rule_panel(step, explanation, _ROOM / scale).scaled(scale)
            if rule.height <= height:
                return rule
        if rule.height <= _BODY - _MIN_GRAPH:
            return rule
        # It must be smaller still, and then has more room across.
        scale *= math.sqrt((_BODY - _MIN_GRAPH) / rule.height)
        return rule_panel(step, explanation, _ROOM / scale).scaled(scale)

    def _explained(self, step: Step) -> Explanation:
        try:
            return self._explainer.explain(step)
        except Exception as error:  # a user's own rule may raise, which must not lose the other slides
            cause = type(error).__name__
            return {"parts": [], "note": f"The rule of {step.op.name} could not be worked out: {cause}."}
