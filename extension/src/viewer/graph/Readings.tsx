/** The body of a card: a row of digits or a thumbnail for each of a value's data, tangent and gradient. */

import { faultOf, formatShape, glanceText } from "../model/format.ts";
import type { Glance, Value } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { type Role, thumbnail } from "../tensor/heat.ts";
import { footnote, HEADER, PADDING, PARTIAL, ROW, THUMBNAIL_GAP } from "./face.ts";
import type { PlacedCard } from "./layout.ts";
import { fitList, fitText, textWidth } from "./text.ts";

export interface Reading {
  role: Role;
  /** Whether the value can have one at all. */
  expected: boolean;
  /** There is none until the timeline gets there. */
  glance: Glance | undefined;
  partial?: boolean;
  stale?: boolean;
}

interface Props {
  card: PlacedCard;
  value: Value;
  constants: string;
  readings: Reading[];
}

const SYMBOLS: Record<Role, string> = { data: "", gradient: "∇", tangent: "∂" };

export function Numbers({ card, value, constants, readings }: Props) {
  const { precision } = useViewer();
  const aside = [footnote(value), constants].filter(Boolean).join(" · ");
  return readings.map(({ role, glance, partial, stale }, row) => {
    if (!glance && !partial) return null;
    const text = (glance ? (glanceText(glance, precision) ?? "…") : "seed") + (partial ? PARTIAL : "");
    const y = HEADER + 12 + row * ROW;
    const room = card.width - 2 * PADDING - textWidth(text, "number") - 6;
    // A what-if puts new numbers on cards that were laid out for the old.
    const widest = card.width - 2 * PADDING - (role === "data" ? 0 : 12);
    const squeezed = textWidth(text, "number") > widest && {
      textLength: widest,
      lengthAdjust: "spacingAndGlyphs",
    };
    return (
      <g key={role} class="nbt-reading" data-role={role} data-stale={stale} data-fault={faultOf(glance)}>
        {(role !== "data" || aside) && (
          <text class={role === "data" ? "nbt-remark" : "nbt-symbol"} x={PADDING} y={y}>
            {SYMBOLS[role] || fitList(aside, "small", room)}
          </text>
        )}
        <text key={text} class="nbt-number" x={card.width - PADDING} y={y} {...squeezed}>
          {text}
        </text>
      </g>
    );
  });
}

/** For a tape with no numbers. */
export function Shape({ card, value, readings }: Props) {
  const right = card.width - PADDING;
  return (
    <>
      <text class="nbt-number" data-role="data" x={right} y={HEADER + 12}>
        {formatShape(value.shape)}
      </text>
      <text class="nbt-remark nbt-constants" x={right} y={HEADER + 12 + ROW}>
        {value.dtype}
      </text>
      {readings.some(({ role, glance }) => role === "gradient" && glance) && (
        <text class="nbt-symbol" data-role="gradient" x={PADDING} y={HEADER + 12 + ROW}>
          {SYMBOLS.gradient}
        </text>
      )}
    </>
  );
}

export function Thumbnails({ card, value, constants, readings }: Props) {
  const room = card.width - 2 * PADDING;
  const width = (room + THUMBNAIL_GAP) / readings.length - THUMBNAIL_GAP;
  const height = card.thumbnailHeight;
  const note = fitText(footnote(value), "small", room);
  const spare = room - textWidth(note, "small") - 8;
  const baseline = HEADER + height + 15;
  return (
    <>
      {readings.map(({ role, expected, glance, partial, stale }, slot) => {
        const image = glance && thumbnail(glance, role);
        const word = glance && "missing" in glance ? glance.missing : glance ? "" : SYMBOLS[role];
        return (
          expected && (
            <g
              key={role}
              class="nbt-thumbnail"
              data-role={role}
              data-stale={stale}
              data-filled={image !== undefined}
              transform={`translate(${PADDING + slot * (width + THUMBNAIL_GAP)} ${HEADER + 1})`}
            >
              <rect width={width} height={height} />
              {image && (
                <image key={image} href={image} width={width} height={height} preserveAspectRatio="none" />
              )}
              {(word || partial) && (
                <text x={width / 2} y={height / 2 + 4}>
                  {partial ? PARTIAL.trim() : word}
                </text>
              )}
            </g>
          )
        );
      })}
      <text class="nbt-remark" x={PADDING} y={baseline}>
        {note}
      </text>
      {constants && (
        <text class="nbt-remark nbt-constants" x={card.width - PADDING} y={baseline}>
          {fitList(constants, "small", spare)}
        </text>
      )}
    </>
  );
}
