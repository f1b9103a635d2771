import { useEffect, useRef } from "preact/hooks";
import { focusViewer } from "../focus.ts";
import { HEADER, PADDING, ROW } from "../graph/face.ts";
import type { Rect } from "../graph/routes.ts";
import { textWidth } from "../graph/text.ts";
import { glanceText } from "../model/format.ts";
import type { Value } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { followDrag } from "./drag.ts";
import { experiments } from "./experiment.ts";
import { moved, scalarOf } from "./leaves.ts";

type Grip = Rect & { id: string; value: Value; number: number };

const NARROWEST = 28;

/**
 * Underlines each number that can be dragged, and rings each card that was changed. The marks take no
 * pointer events, so that a click on a card is still a click on that card.
 */
export function Grips() {
  const state = useViewer();
  const experiment = experiments.use();
  const { tape, cards } = state.drawing.value;
  const layer = useRef<SVGGElement>(null);
  const leaves = new Set(experiment.leaves.value);
  const changed = new Set(experiment.changed.value);
  const shown = [...cards.values()].filter(({ at }) => at <= state.position.value);
  const grips = useRef<Grip[]>([]);
  grips.current = shown.flatMap(({ id, x, y, width, sections }) => {
    const value = sections[0]?.value;
    const number = value && leaves.has(value) ? scalarOf(tape, value) : undefined;
    if (!value || number === undefined) return [];
    const size = textWidth(glanceText(tape.glance(value.data), state.precision) ?? "", "number");
    return { id, value, number, x: x + width - PADDING - size, y: y + HEADER - 2, width: size, height: ROW };
  });

  useEffect(() => {
    const svg = layer.current?.ownerSVGElement;
    if (!svg) return;
    const gripAt = ({ clientX, clientY }: PointerEvent) => {
      const at = new DOMPoint(clientX, clientY).matrixTransform(layer.current?.getScreenCTM()?.inverse());
      return grips.current.find(({ x, y, width, height }) => {
        const left = x + width - Math.max(width + 4, NARROWEST);
        return at.x >= left && at.x <= x + width + PADDING && at.y >= y && at.y <= y + height;
      });
    };
    const hover = (event: PointerEvent) => svg.toggleAttribute("data-gripped", gripAt(event) !== undefined);
    const press = (event: PointerEvent) => {
      const grip = event.button ? undefined : gripAt(event);
      if (!grip) return;
      // Then there is no mousedown, which would pan the graph, but would also move the focus.
      event.preventDefault();
      focusViewer(svg);
      const { value, number } = grip;
      const scale = experiment.scaleOf(value);
      followDrag(event, (pixels) => experiment.set(value, 0, moved(value, number, pixels, scale)));
    };
    const over = new AbortController();
    svg.addEventListener("pointermove", hover, over);
    svg.addEventListener("pointerdown", press, over);
    return () => over.abort();
  }, [experiment]);

  return (
    <g ref={layer} class="nbt-grips">
      {grips.current.map(({ id, x, y, width, height }) => (
        <path key={id} d={`M${x},${y + height}h${width}`} />
      ))}
      {shown
        .filter(({ item }) => item.kind !== "range" && item.values.some((index) => changed.has(index)))
        .map(({ id, x, y, width, height }) => (
          <rect key={id} x={x} y={y} width={width} height={height} rx={15} />
        ))}
    </g>
  );
}
