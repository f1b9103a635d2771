import { useSignal } from "@preact/signals";
import { useLayoutEffect } from "preact/hooks";
import { useViewer } from "../state.ts";

/** A browser paints all of an SVG at every change, which past this many cards slows a step. */
const MAX_CARDS = 120;
/** Panning redraws the graph only when it crosses a multiple of this. */
const STRIDE = 200;
/** About as far as a step pans. */
const BEYOND = 800;

/** Tells whether a stretch of the graph, from `left` to `right`, is worth putting on the page. */
export function useNearby(): (left: number, right: number) => boolean {
  const { drawing, visible } = useViewer();
  const [from, to] = [useSignal(-BEYOND), useSignal(BEYOND)];

  useLayoutEffect(() => {
    let timer: ReturnType<typeof setTimeout> | undefined;
    const stop = visible.subscribe((view) => {
      if (!view) return;
      const follow = () => {
        from.value = Math.floor(view.x / STRIDE) * STRIDE - BEYOND;
        to.value = Math.ceil((view.x + view.width) / STRIDE) * STRIDE + BEYOND;
      };
      clearTimeout(timer);
      // While all that is in view is drawn, a step need not wait for the cards beyond it.
      if (view.x < from.peek() || view.x + view.width > to.peek()) follow();
      else timer = setTimeout(follow, 20);
    });
    return () => {
      stop();
      clearTimeout(timer);
    };
  }, [visible]);

  if (drawing.value.cards.size <= MAX_CARDS) return () => true;
  const [start, end] = [from.value, to.value];
  return (left, right) => right >= start && left <= end;
}
