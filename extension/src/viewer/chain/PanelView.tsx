import type { Panel } from "../model/explanation.ts";
import { formatNumber, formatShape, nonfiniteLabel } from "../model/format.ts";
import { useViewer } from "../state.ts";
import { thumbnail } from "../tensor/heat.ts";
import { indexOf } from "./links.ts";
import type { Size } from "./sizes.ts";

interface Props {
  panel: Panel;
  cell: Size;
  marked: number[];
  point: (element: number | undefined) => void;
}

/** One labelled tensor of a picture. */
export function PanelView({ panel, cell, marked, point }: Props) {
  const { precision } = useViewer();
  const { glance: preview, shape } = panel;
  const only = marked.length === 1 ? marked[0] : undefined;
  const number = only !== undefined && "numbers" in preview ? preview.numbers[only] : undefined;
  const reading = number === undefined ? "" : ` = ${formatNumber(number, precision)}`;
  const isScalar = "numbers" in preview && preview.numbers.length === 1;
  const nonfinite = nonfiniteLabel(preview);
  return (
    <figure class="nbt-operand" data-role={panel.of} style={{ width: `${cell.panel}px` }}>
      <figcaption title={panel.label}>{panel.label}</figcaption>
      {"missing" in preview ? (
        <p class="nbt-hint">{preview.missing}</p>
      ) : isScalar ? (
        <code>{formatNumber(preview.numbers[0] ?? "", precision)}</code>
      ) : (
        <Cells panel={panel} cell={cell} marked={marked} point={point} />
      )}
      <p class="nbt-extent">
        {shape &&
          (only === undefined || isScalar
            ? formatShape(shape)
            : `[${indexOf(only, shape).join(", ")}]${reading}`)}
        {panel.part && <span>{nonfinite ? `has ${nonfinite}` : panel.part}</span>}
      </p>
    </figure>
  );
}

function Cells({ panel: { glance: preview, of, label, part }, cell, marked, point }: Props) {
  const { precision } = useViewer();
  if ("missing" in preview) return null;
  const { rows, columns } = preview;
  const x = (element: number) => (element % columns) * cell.width;
  const y = (element: number) => Math.floor(element / columns) * cell.height;

  function onPointerMove(event: PointerEvent) {
    const { left, top, width, height } = (event.currentTarget as Element).getBoundingClientRect();
    const along = (fraction: number, count: number) =>
      Math.max(0, Math.min(Math.floor(fraction * count), count - 1));
    const row = along((event.clientY - top) / height, rows);
    point(row * columns + along((event.clientX - left) / width, columns));
  }

  const outline = marked.map((i) => `M${x(i)} ${y(i)}h${cell.width}v${cell.height}h${-cell.width}z`);
  const [width, height] = [columns * cell.width, rows * cell.height];
  return (
    <svg
      class="nbt-cells"
      role="img"
      aria-label={label}
      width={width}
      height={height}
      data-digits={cell.digits}
      onPointerMove={part ? undefined : onPointerMove}
      onPointerLeave={() => point(undefined)}
    >
      <image href={thumbnail(preview, of)} width={width} height={height} preserveAspectRatio="none" />
      {cell.digits &&
        "numbers" in preview &&
        preview.numbers.map((number, i) => (
          <text key={i} x={x(i) + cell.width / 2} y={y(i) + cell.height / 2}>
            {formatNumber(number, precision)}
          </text>
        ))}
      {marked.length > 0 && <path class="nbt-marked" data-elements={marked.join(" ")} d={outline.join("")} />}
    </svg>
  );
}
