import type { Panel } from "../model/explanation.ts";
import { formatNumber, formatShape, formatSpan, nonfiniteLabel } from "../model/format.ts";
import type { Scalar } from "../model/scene.ts";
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

/** The index of a cell. Where a panel is scaled down, it has a range of rows or columns. */
function indexText({ shape, part, block = [1, 1], glance: preview }: Panel, cell: number): string {
  if (!part || !shape || "missing" in preview) return `[${indexOf(cell, shape ?? []).join(", ")}]`;
  const sizes = [1, ...shape].slice(-2);
  const spans = [Math.floor(cell / preview.columns), cell % preview.columns].map((at, axis) =>
    formatSpan(at * (block[axis] ?? 1), block[axis] ?? 1, sizes[axis] ?? 1),
  );
  return `[${[...shape.map(() => 0), ...spans].slice(-shape.length).join(", ")}]`;
}

/** One labelled tensor of a picture. */
export function PanelView({
  panel,
  cell,
  marked,
  point,
  numbers,
  whyNoNumbers,
}: Props & { numbers: Scalar[] | undefined; whyNoNumbers: string }) {
  const { precision } = useViewer();
  const { glance: preview, shape } = panel;
  const only = marked.length === 1 ? marked[0] : undefined;
  const number = only === undefined ? undefined : numbers?.[only];
  const sign = panel.block?.some((size) => size > 1) ? "largest" : "=";
  const reading = number === undefined ? whyNoNumbers : `${sign} ${formatNumber(number, precision)}`;
  const isScalar = "numbers" in preview && preview.numbers.length === 1;
  const nonfinite = nonfiniteLabel(preview);
  return (
    <figure class="nbt-operand" data-role={panel.of} style={{ width: `${cell.panel}px` }}>
      <figcaption title={panel.label}>{panel.label}</figcaption>
      {"missing" in preview ? (
        <p class="nbt-hint">{preview.missing}</p>
      ) : isScalar ? (
        <code onPointerEnter={() => point(0)} onPointerLeave={() => point(undefined)}>
          {formatNumber(preview.numbers[0] ?? "", precision)}
        </code>
      ) : (
        <Cells panel={panel} cell={cell} marked={marked} point={point} />
      )}
      <p class="nbt-extent">
        {shape &&
          (only === undefined || isScalar ? formatShape(shape) : `${indexText(panel, only)} ${reading}`)}
        {panel.part && <span>{nonfinite ? `has ${nonfinite}` : panel.part}</span>}
      </p>
    </figure>
  );
}

function Cells({ panel: { glance: preview, of, label, part, block }, cell, marked, point }: Props) {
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
      onPointerMove={part && !block ? undefined : onPointerMove}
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
