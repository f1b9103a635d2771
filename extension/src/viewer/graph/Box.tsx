import { CHEVRON } from "./face.ts";
import type { PlacedBox } from "./layout.ts";
import { fitText, textWidth } from "./text.ts";

const INSET = 14;

/** An open fold. */
export function Box({ box: { fold, x, y, width, height }, dim }: { box: PlacedBox; dim: boolean }) {
  const room = width - 2 * INSET - CHEVRON;
  const title = fitText(fold.title, "title", room);
  const showsType =
    fold.type !== fold.title && textWidth(title, "title") + textWidth(fold.type, "label") + 10 < room;
  return (
    <g class="nbt-box" data-id={fold.id} data-dim={dim} transform={`translate(${x} ${y})`}>
      <rect class="nbt-frame" width={width} height={height} rx={12} />
      <g class="nbt-handle">
        <title>Fold {fold.title}</title>
        <rect width={width} height={32} />
        <path d={`M${INSET},15h8l-4,6z`} />
        <text class="nbt-title" x={INSET + CHEVRON} y={22}>
          {title}
        </text>
        {showsType && (
          <text class="nbt-label" x={width - INSET} y={22}>
            {fold.type}
          </text>
        )}
      </g>
    </g>
  );
}
