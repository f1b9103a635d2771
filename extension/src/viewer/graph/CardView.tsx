import { useMemo } from "preact/hooks";
import type { Tint } from "../explore/tints.ts";
import { nonfiniteLabel } from "../model/format.ts";
import { type Moment, type Reading, readingAt } from "../model/moment.ts";
import { isLeaf } from "../model/picture.ts";
import type { Phase } from "../model/scene.ts";
import { isFold } from "../model/tape.ts";
import { useViewer } from "../state.ts";
import { Badge } from "./Badge.tsx";
import { CHEVRON, HEADER, isScalar, PADDING, ROW, type Section } from "./cardContent.ts";
import type { PlacedCard } from "./layout.ts";
import { Numbers, Shape, Thumbnails } from "./Readings.tsx";
import { fitText, textWidth } from "./text.ts";

interface Props {
  card: PlacedCard;
  moment: Moment;
  /** The phase of the step just done, if it was done here. */
  current: Phase | undefined;
  selected: boolean;
  dim: boolean;
  tint: Tint | undefined;
}

export function CardView({ card, moment, current, selected, dim, tint: colouring }: Props) {
  const { tape } = useViewer();

  const readings = card.sections.map(({ value }) =>
    value ? card.roles.map((role) => readingAt(value, role, tape, moment)) : [],
  );
  const failed = card.item.failure !== undefined && card.item.failure.at <= moment.position;
  const hasGradient = readings
    .flat()
    .some(({ role, preview, partial }) => role === "gradient" && preview && !partial);
  const tint = colouring?.by === "gradient" && !hasGradient ? undefined : colouring;
  // Render a card again only if what it shows has changed. A step changes few of them.
  const shown = readings.flat().flatMap(({ preview, partial, stale }) => [preview, partial, stale]);
  return useMemo(
    () => <CardBody {...{ card, readings, failed, current, selected, dim, tint }} />,
    [card, failed, current, selected, dim, tint, ...shown],
  );
}

function CardBody({
  card,
  readings,
  failed,
  current,
  selected,
  dim,
  tint,
}: Omit<Props, "moment"> & { readings: Reading[][]; failed: boolean }) {
  const { item, width, height, stackOffset, remarks } = card;
  const labels = readings.flat().map(({ preview }) => nonfiniteLabel(preview));
  const alarm = failed ? "failed" : labels.includes("NaN") ? "NaN" : labels.find(Boolean);
  const radius = isLeaf(card) ? 15 : 8;
  return (
    <g
      class="nbt-card"
      data-id={item.id}
      data-kind={isFold(item) ? "fold" : item.kind}
      data-copy={card.copy}
      data-current={current !== undefined}
      data-phase={current}
      data-selected={selected}
      data-dim={dim}
      data-alarm={alarm}
      data-tinted={tint !== undefined}
      style={tint && { "--tint": tint.colour, "--on-tint": tint.ink }}
      transform={`translate(${card.x} ${card.y})`}
    >
      <title>{failed ? item.failure?.error : tooltip(card)}</title>
      {selected && (
        <rect class="nbt-halo" x={-5} y={-5} width={width + 10} height={height + 10} rx={radius + 5} />
      )}
      {stackOffset > 0 && (
        <rect class="nbt-stack" x={stackOffset} y={-stackOffset} width={width} height={height} rx={radius} />
      )}
      <rect class="nbt-frame" width={width} height={height} rx={radius} />
      {card.sections.map((section, i) => (
        <SectionView key={section.top} card={card} section={section} readings={readings[i] ?? []} />
      ))}
      {remarks.map((remark, i) => (
        <text key={remark} class="nbt-remark" x={PADDING} y={height - 10 - (remarks.length - 1 - i) * ROW}>
          {fitText(remark, "small", width - 2 * PADDING)}
        </text>
      ))}
      {isFold(item) && (
        <g class="nbt-handle">
          <title>Open {item.title}</title>
          <rect width={width} height={HEADER} />
          <path d={`M${PADDING + 1},9v8l6,-4z`} />
        </g>
      )}
      {card.deviceLabel && (
        <Badge kind={item.transfer ? "transfer" : "device"} text={card.deviceLabel} x={8} y={-4} />
      )}
      {tint && <Badge kind="figure" text={tint.text} x={width - 6} y={height + 3} />}
      {alarm && (
        <g class="nbt-alarm" transform={`translate(${width - 28} -4)`}>
          <rect x={-20} y={-8} width={40} height={16} rx={8} />
          <text y={4}>{alarm}</text>
        </g>
      )}
    </g>
  );
}

function tooltip({ item, sections }: PlacedCard): string {
  if (isFold(item)) return [item.title, item.type].filter(Boolean).join(" · ");
  return [sections[0]?.value?.name ?? item.title, item.label, item.constants].filter(Boolean).join(" · ");
}

function SectionView({
  card,
  section,
  readings,
}: {
  card: PlacedCard;
  section: Section;
  readings: Reading[];
}) {
  const { top, title, value, constants, table } = section;
  const left = PADDING + (isFold(card.item) ? CHEVRON : 0);
  const room = card.width - PADDING - left;
  const spare = room - textWidth(title, "title") - 10;
  // If both do not fit, keep a fold's name and drop its class, which the tooltip also gives.
  const isCrowded = isFold(card.item) && textWidth(section.label, "label") > spare + 0.5;
  const label = isCrowded ? "" : fitText(section.label, "label", Math.max(room / 2, spare));
  const Body = card.shapesOnly ? Shape : value && isScalar(value) ? Numbers : Thumbnails;
  return (
    <g transform={`translate(0 ${top})`}>
      {top > 0 && <path class="nbt-divider" d={`M0,2h${card.width}`} />}
      <text class="nbt-title" x={left} y={18}>
        {fitText(title, "title", room - (label ? textWidth(label, "label") + 10 : 0))}
      </text>
      {label && (
        <text class="nbt-label" x={card.width - PADDING} y={18}>
          {label}
        </text>
      )}
      {value && <Body {...{ card, value, constants, table, readings }} />}
    </g>
  );
}
