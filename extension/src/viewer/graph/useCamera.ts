import { useSignal } from "@preact/signals";
import { useLayoutEffect, useRef } from "preact/hooks";
import { useViewer, type ViewerState } from "../state.ts";
import { Camera, MARGIN, readableScale } from "./camera.ts";
import type { Drawing } from "./layout.ts";
import type { Rect } from "./routes.ts";

const [MIN_HEIGHT, MAX_HEIGHT] = [150, 480];
const MAX_WRAPPED_HEIGHT = 580;
const FULL_SCREEN_MAGNIFY = 2;
/** A live graph starts with room to grow, and never shrinks, so that the panes under it do not move. */
const MIN_LIVE_HEIGHT = 260;

function union(rects: Rect[]): Rect {
  const x = Math.min(...rects.map((rect) => rect.x));
  const y = Math.min(...rects.map((rect) => rect.y));
  const right = Math.max(...rects.map((rect) => rect.x + rect.width));
  const bottom = Math.max(...rects.map((rect) => rect.y + rect.height));
  return { x, y, width: right - x, height: bottom - y };
}

/** The current card with as many of its inputs as can be seen with it. At the start, the first input. */
function focusOf(state: ViewerState, drawing: Drawing, camera: Camera): Rect | undefined {
  const subject = state.subject.value;
  const card = subject
    ? drawing.cards.get(drawing.owners.get(subject.item.id) ?? "")
    : [...drawing.cards.values()].filter(({ at }) => at === 0).sort((a, b) => a.x - b.x)[0];
  if (!card) return undefined;
  let focus: Rect = card;
  for (const { source, target } of drawing.routes) {
    const input = target === card.id && drawing.cards.get(source);
    if (input && camera.canShow(union([focus, input]))) focus = union([focus, input]);
  }
  return focus;
}

/** Gives the graph its height, and keeps the current step in view. */
export function useCamera() {
  const state = useViewer();
  const drawing = state.drawing.value;
  const fullScreen = state.fullScreen.value;
  const svg = useRef<SVGSVGElement>(null);
  const stage = useRef<SVGGElement>(null);
  const camera = useRef<Camera | null>(null);
  const width = useSignal(0);
  const measuredHeight = useSignal(0);

  useLayoutEffect(() => {
    const element = svg.current;
    if (!element || !stage.current) return;
    const made = new Camera(element, stage.current, (view) => {
      state.visible.value = view;
    });
    camera.current = made;
    const measure = () => {
      ({ width: width.value, height: measuredHeight.value } = made.measure());
    };
    measure();
    const observer = new ResizeObserver(measure);
    observer.observe(element);
    return () => observer.disconnect();
  }, []);

  const maxHeight = drawing.isWrapped ? MAX_WRAPPED_HEIGHT : MAX_HEIGHT;
  const scale = readableScale(drawing, { width: width.value, height: maxHeight }, 1);
  const minHeight = useRef(state.program.isLive ? MIN_LIVE_HEIGHT : MIN_HEIGHT);
  const height = Math.round(
    Math.max(minHeight.current, Math.min(drawing.height * scale + 2 * MARGIN, maxHeight)),
  );
  if (state.program.isLive) minHeight.current = height;
  const framedFor = useRef("");

  useLayoutEffect(() => {
    if (!camera.current) return;
    camera.current.measure();
    camera.current.content = drawing;
    camera.current.magnify = fullScreen ? FULL_SCREEN_MAGNIFY : 1;
    const [before, now] = [framedFor.current, drawing.cards.size ? `${fullScreen} ${width.value}` : ""];
    framedFor.current = now;
    if (state.program.report.peek() && now && now === before && !drawing.changed) {
      return camera.current.followGrowth(focusOf(state, drawing, camera.current));
    }
    camera.current.frame(undefined);
    const changed =
      drawing.cards.get(drawing.changed ?? "") ??
      drawing.boxes.find(({ fold }) => fold.id === drawing.changed);
    const current = focusOf(state, drawing, camera.current);
    // Of a box too large to see whole, show the current step if that is inside, or else its start.
    if (changed && !camera.current.canShow(changed)) {
      const inside = current && current.x >= changed.x && current.x <= changed.x + changed.width;
      camera.current.frame(inside ? current : { ...changed, width: width.value / 2 });
    } else camera.current.frame(changed ?? current);
  }, [drawing.owners, fullScreen, width.value, height, measuredHeight.value]);

  useLayoutEffect(() => {
    const focus = camera.current && focusOf(state, drawing, camera.current);
    if (focus) camera.current?.reveal(focus);
  }, [state.position.value, state.selection.value?.id]);

  return { svg, stage, camera, height: fullScreen ? undefined : height };
}
