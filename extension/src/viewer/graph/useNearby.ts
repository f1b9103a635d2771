import { type ReadonlySignal, useComputed } from "@preact/signals";
import { useViewer } from "../state.ts";
import type { Rect } from "./routes.ts";

/** A browser paints all of an SVG at every change, which past this many cards slows a step. */
const MOST_CARDS = 120;
/** Panning redraws the graph only when it crosses a multiple of this. */
const STRIDE = 1200;

/** Tells whether a stretch of the graph, from `left` to `right`, is worth putting on the page. */
export function useNearby(visible: ReadonlySignal<Rect | null>): (left: number, right: number) => boolean {
  const { drawing } = useViewer();
  const from = useComputed(() => (Math.floor((visible.value?.x ?? 0) / STRIDE) - 1) * STRIDE);
  const to = useComputed(() => {
    const { x = 0, width = 0 } = visible.value ?? {};
    return (Math.ceil((x + width) / STRIDE) + 1) * STRIDE;
  });
  if (drawing.value.cards.size <= MOST_CARDS) return () => true;
  const [start, end] = [from.value, to.value];
  return (left, right) => right >= start && left <= end;
}
