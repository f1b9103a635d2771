import { useEffect, useRef } from "preact/hooks";
import { focusViewer } from "../focus.ts";
import { HEADER, PADDING, ROW } from "../graph/cardContent.ts";
import type { Rect } from "../graph/routes.ts";
import { textWidth } from "../graph/text.ts";
import { previewText } from "../model/format.ts";
import type { Value } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { followDrag } from "./drag.ts";
import { experiments } from "./experiment.ts";
import { afterDrag, scalarOf } from "./leaves.ts";

type Handle = Rect & { id: string; value: Value; number: number };

const MIN_WIDTH = 28;

/**
 * Underlines each number that can be dragged, and rings each card that was changed. The marks take no
 * pointer events, so that a click on a card is still a click on that card.
 */
export function DragHandles() {
  const state = useViewer();
  const experiment = experiments.use();
  const { tape, cards } = state.drawing.value;
  const layer = useRef<SVGGElement>(null);
  const leaves = new Set(experiment.leaves.value);
  const changed = new Set(experiment.changed.value);
  const shown = [...cards.values()].filter(({ at }) => at <= state.position.value);
  const handles = useRef<Handle[]>([]);
  handles.current = shown.flatMap(({ id, x, y, width, sections }) => {
    const value = sections[0]?.value;
    const number = value && leaves.has(value) ? scalarOf(tape, value) : undefined;
    if (!value || number === undefined) return [];
    const size = textWidth(previewText(tape.preview(value.data), state.precision) ?? "", "number");
    return { id, value, number, x: x + width - PADDING - size, y: y + HEADER - 2, width: size, height: ROW };
  });

  useEffect(() => {
    const svg = layer.current?.ownerSVGElement;
    if (!svg) return;
    const handleAt = ({ clientX, clientY }: PointerEvent) => {
      const at = new DOMPoint(clientX, clientY).matrixTransform(layer.current?.getScreenCTM()?.inverse());
      return handles.current.find(({ x, y, width, height }) => {
        const left = x + width - Math.max(width + 4, MIN_WIDTH);
        return at.x >= left && at.x <= x + width + PADDING && at.y >= y && at.y <= y + height;
      });
    };
    const hover = (event: PointerEvent) => svg.toggleAttribute("data-gripped", handleAt(event) !== undefined);
    const press = (event: PointerEvent) => {
      const handle = event.button ? undefined : handleAt(event);
      if (!handle) return;
      // Prevent the mousedown, which would pan the graph. It would also have set the focus, so do that here.
      event.preventDefault();
      focusViewer(svg);
      const { value, number } = handle;
      const scale = experiment.scaleOf(value);
      followDrag(event, (pixels) => experiment.set(value, 0, afterDrag(value, number, pixels, scale)));
    };
    const listeners = new AbortController();
    svg.addEventListener("pointermove", hover, listeners);
    svg.addEventListener("pointerdown", press, listeners);
    return () => listeners.abort();
  }, [experiment]);

  return (
    <g ref={layer} class="nbt-grips">
      {handles.current.map(({ id, x, y, width, height }) => (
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
