import { useViewer } from "../state.ts";
import type { Rect } from "./routes.ts";

/** A bar that says which stretch of a wide graph is in view. Pressing on it goes there. */
export function Overview({ panTo }: { panTo: (rect: Rect) => void }) {
  const { drawing, visible } = useViewer();
  const { width } = drawing.value;
  const view = visible.value;
  if (!view || (view.x <= 1 && view.x + view.width >= width - 1)) return null;
  const percent = (x: number) => `${Math.max(0, Math.min(x / width, 1)) * 100}%`;
  const follow = (event: PointerEvent) => {
    const bar = event.currentTarget as HTMLElement;
    if (event.type === "pointerdown") bar.setPointerCapture(event.pointerId);
    if (!bar.hasPointerCapture(event.pointerId)) return;
    const { left, width: length } = bar.getBoundingClientRect();
    panTo({ ...view, x: ((event.clientX - left) / length) * width - view.width / 2 });
  };
  return (
    <div class="nbt-overview" onPointerDown={follow} onPointerMove={follow}>
      <i style={{ left: percent(view.x), right: percent(width - view.x - view.width) }} />
    </div>
  );
}
