import type { Fold } from "../model/scene.ts";
import { CHEVRON } from "./face.ts";
import type { PlacedBox } from "./layout.ts";
import { fitText, textWidth } from "./text.ts";

const INSET = 14;
export const PICKER_WIDTH = 78;

/** How far across its box a fold's title reaches, with the gap after it. */
export function headingWidth({ title }: Fold): number {
  return INSET + CHEVRON + Math.min(textWidth(title, "title"), 260) + 10;
}

/** An open fold. */
export function Box({ box: { fold, x, y, width, height, heading }, dim }: { box: PlacedBox; dim: boolean }) {
  const spare = width - heading - INSET - (fold.count ? PICKER_WIDTH + 10 : 0);
  return (
    <g class="nbt-box" data-id={fold.id} data-dim={dim} transform={`translate(${x} ${y})`}>
      <rect class="nbt-frame" width={width} height={height} rx={12} />
      <g class="nbt-handle">
        <title>Fold {fold.title}</title>
        <rect width={width} height={32} />
        <path d={`M${INSET},15h8l-4,6z`} />
        <text class="nbt-title" x={INSET + CHEVRON} y={22}>
          {fitText(fold.title, "title", heading - INSET - CHEVRON - 9)}
        </text>
        {fold.type !== fold.title && textWidth(fold.type, "label") < spare && (
          <text class="nbt-label" x={width - INSET} y={22}>
            {fold.type}
          </text>
        )}
      </g>
    </g>
  );
}
