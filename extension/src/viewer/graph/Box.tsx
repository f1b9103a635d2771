import type { ComponentChildren } from "preact";
import type { Fold } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { CHEVRON } from "./cardContent.ts";
import type { PlacedBox } from "./layout.ts";
import { fitText, textWidth } from "./text.ts";

const INSET = 14;
export const PICKER_WIDTH = 78;

/** How far across its box a fold's title reaches, with the gap after it. */
export function headingWidth({ title }: Fold): number {
  return INSET + CHEVRON + Math.min(textWidth(title, "title"), 260) + 10;
}

/** Whether the box has room to give the fold's type, and how much room its top row has left after that. */
function topRow({ fold, width, heading }: PlacedBox): { hasType: boolean; spare: number } {
  const room = width - heading - INSET - (fold.count ? PICKER_WIDTH + 10 : 0);
  const type = textWidth(fold.type, "label");
  const hasType = fold.type !== fold.title && type < room;
  return { hasType, spare: Math.max(0, hasType ? room - type : room) };
}

/** A part of a box's heading, which stays in sight when the box's left edge does not. */
export function Heading({ box, children }: { box: PlacedBox; children: ComponentChildren }) {
  const hidden = (useViewer().visible.value?.x ?? 0) - box.x;
  const shift = Math.max(0, Math.min(hidden, topRow(box).spare));
  return <g transform={`translate(${shift})`}>{children}</g>;
}

/** An open fold. */
export function Box({ box, dim }: { box: PlacedBox; dim: boolean }) {
  const { fold, x, y, width, height, heading } = box;
  return (
    <g class="nbt-box" data-id={fold.id} data-dim={dim} transform={`translate(${x} ${y})`}>
      <rect class="nbt-frame" width={width} height={height} rx={12} />
      <g class="nbt-handle">
        <title>Fold {fold.title}</title>
        <rect width={width} height={32} />
        <Heading box={box}>
          <path d={`M${INSET},15h8l-4,6z`} />
          <text class="nbt-title" x={INSET + CHEVRON} y={22}>
            {fitText(fold.title, "title", heading - INSET - CHEVRON - 9)}
          </text>
        </Heading>
        {topRow(box).hasType && (
          <text class="nbt-label" x={width - INSET} y={22}>
            {fold.type}
          </text>
        )}
      </g>
    </g>
  );
}
