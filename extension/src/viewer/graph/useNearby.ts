import { useSignal } from "@preact/signals";
import { useLayoutEffect } from "preact/hooks";
import { useViewer } from "../state.ts";

/** With more cards, only those near the view are drawn. Browsers repaint a whole SVG at every change. */
const MAX_CARDS = 120;
/** Panning redraws the graph only when it crosses a multiple of this. */
const STRIDE = 200;
/** How far outside the view cards are still drawn. A step pans about this far. */
const MARGIN = 800;

/** Tells whether a stretch of the graph, from `left` to `right`, is worth putting on the page. */
export function useNearby(): (left: number, right: number) => boolean {
  const { drawing, visible } = useViewer();
  const [from, to] = [useSignal(-MARGIN), useSignal(MARGIN)];

  useLayoutEffect(() => {
    let timer: ReturnType<typeof setTimeout> | undefined;
    const stop = visible.subscribe((view) => {
      if (!view) return;
      const follow = () => {
        from.value = Math.floor(view.x / STRIDE) * STRIDE - MARGIN;
        to.value = Math.ceil((view.x + view.width) / STRIDE) * STRIDE + MARGIN;
      };
      clearTimeout(timer);
      // Draw at once if something in view is missing. Otherwise wait, so that the step is painted first.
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
