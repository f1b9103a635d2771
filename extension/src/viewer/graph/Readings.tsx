/** The body of a card: a row of digits or a thumbnail for each of a value's data, tangent and gradient. */

import { formatNumber, formatShape, nonfiniteLabel, previewText } from "../model/format.ts";
import type { Reading } from "../model/moment.ts";
import type { Role, Scalar, Value } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { cssColour, normalise, thumbnail } from "../tensor/heat.ts";
import { axisNames, captionsOf, firstWords } from "./captions.ts";
import {
  CAPTION,
  CELL_GAP,
  expects,
  footnote,
  HEADER,
  heightOf,
  PADDING,
  PARTIAL,
  ROW,
  type Table,
  THUMBNAIL_GAP,
} from "./cardContent.ts";
import type { PlacedCard } from "./layout.ts";
import { type Font, fitList, fitText, textWidth } from "./text.ts";

interface Props {
  card: PlacedCard;
  value: Value;
  constants: string;
  table: Table | undefined;
  readings: Reading[];
}

const SYMBOLS: Record<Role, string> = { data: "", gradient: "∇", tangent: "∂" };
/** Faint enough that coloured digits keep their contrast. */
const CELL_TINT = 0.22;

export function Numbers({ card, value, constants, readings }: Props) {
  const { precision } = useViewer();
  const details = [footnote(value), constants].filter(Boolean).join(" · ");
  return readings.map(({ role, preview, partial, stale }, row) => {
    if (!preview && !partial) return null;
    const text = (preview ? (previewText(preview, precision) ?? "…") : "seed") + (partial ? PARTIAL : "");
    const y = HEADER + 12 + row * ROW;
    const room = card.width - 2 * PADDING - textWidth(text, "number") - 6;
    const widest = card.width - 2 * PADDING - (role === "data" ? 0 : 12);
    return (
      <g
        key={role}
        class="nbt-reading"
        data-role={role}
        data-stale={stale}
        data-fault={nonfiniteLabel(preview)}
      >
        {(role !== "data" || details) && (
          <text class={role === "data" ? "nbt-remark" : "nbt-symbol"} x={PADDING} y={y}>
            {SYMBOLS[role] || fitList(details, "small", room)}
          </text>
        )}
        <text
          key={text}
          class="nbt-number"
          x={card.width - PADDING}
          y={y}
          {...squeezed(text, "number", widest)}
        >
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
      {readings.some(({ role, preview }) => role === "gradient" && preview) && (
        <text class="nbt-symbol" data-role="gradient" x={PADDING} y={HEADER + 12 + ROW}>
          {SYMBOLS.gradient}
        </text>
      )}
    </>
  );
}

/** Heat maps. A tiny tensor's are faint, and have its numbers on them. */
export function Thumbnails({ card, value, constants, table, readings }: Props) {
  const { tape } = useViewer();
  const room = card.width - 2 * PADDING;
  const { names, text, part } = captionsOf(value, tape);
  const isImage = tape.preview(value.data).image !== undefined;
  const slots = table ? readings.filter(({ role }) => table.roles.includes(role)) : readings;
  const width = table?.stacked ? room : (room + THUMBNAIL_GAP) / slots.length - THUMBNAIL_GAP;
  const height = table?.height ?? card.thumbnailHeight;
  const [across, down] = table?.stacked ? [0, height + THUMBNAIL_GAP] : [width + THUMBNAIL_GAP, 0];
  const note = fitText(footnote(value), "small", room);
  const spare = room - textWidth(note, "small") - 8;
  const baseline = HEADER + (table ? heightOf(table) : height) + 15;
  // The "+ …" of a partial sum goes under a table. On top of it, it would hide a number.
  const isPartial = table && slots.some(({ partial }) => partial);
  return (
    <>
      {slots.map(({ role, preview, partial, stale }, slot) => {
        const image = preview && thumbnail(preview, role);
        const numbers = table && preview && "numbers" in preview ? preview.numbers : undefined;
        const word = preview && "missing" in preview ? preview.missing : preview ? "" : SYMBOLS[role];
        return (
          expects(value, role) && (
            <g
              key={role}
              class="nbt-thumbnail"
              data-role={role}
              data-stale={stale}
              data-filled={image !== undefined}
              data-digits={numbers !== undefined}
              transform={`translate(${PADDING + slot * across} ${HEADER + 1 + slot * down})`}
            >
              <rect width={width} height={height} />
              {table && numbers ? (
                <Cells {...{ table, numbers, role, width }} />
              ) : (
                <>
                  {image && (
                    <image
                      key={image}
                      href={image}
                      width={width}
                      height={height}
                      preserveAspectRatio={isImage ? undefined : "none"}
                    />
                  )}
                  {(word || partial) && (
                    <text x={width / 2} y={height / 2 + 4}>
                      {partial ? PARTIAL.trim() : word}
                    </text>
                  )}
                </>
              )}
            </g>
          )
        );
      })}
      <text class="nbt-remark" x={PADDING} y={baseline}>
        {note}
      </text>
      {[names && axisNames(names, room), text && firstWords(text, room), part && fitText(part, "tiny", room)]
        .filter(Boolean)
        .map((line, i) => (
          <text key={i} class="nbt-remark nbt-axis-names" x={PADDING} y={baseline + (i + 1) * CAPTION}>
            {line}
          </text>
        ))}
      {isPartial ? (
        <text class="nbt-symbol nbt-constants" data-role="gradient" x={card.width - PADDING} y={baseline}>
          {PARTIAL.trim()}
        </text>
      ) : (
        constants && (
          <text class="nbt-remark nbt-constants" x={card.width - PADDING} y={baseline}>
            {fitList(constants, "small", spare)}
          </text>
        )
      )}
    </>
  );
}

function Cells({
  table,
  numbers,
  role,
  width,
}: {
  table: Table;
  numbers: Scalar[];
  role: Role;
  width: number;
}) {
  const { precision } = useViewer();
  const [across, down] = [width / table.columns, table.height / table.rows];
  const levels = normalise(numbers);
  return numbers.map((number, i) => {
    const [x, y] = [(i % table.columns) * across, Math.floor(i / table.columns) * down];
    const text = formatNumber(number, precision);
    return (
      <g key={`${i} ${text}`} class="nbt-cell">
        <path d={`M${x},${y}h${across}v${down}H${x}z`} fill={cssColour(levels[i] ?? 0, role, CELL_TINT)} />
        <text
          x={x + across - CELL_GAP / 2}
          y={y + down / 2 + 4}
          {...squeezed(text, "cell", across - CELL_GAP)}
        >
          {text}
        </text>
      </g>
    );
  });
}

/** Attributes that squeeze text into `room`. A what-if's numbers may be wider than the card was made for. */
function squeezed(text: string, font: Font, room: number) {
  return textWidth(text, font) > room + 0.5 && { textLength: room, lengthAdjust: "spacingAndGlyphs" };
}
