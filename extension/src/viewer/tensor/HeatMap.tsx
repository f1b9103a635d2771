import { useMemo, useState } from "preact/hooks";
import { formatNumber } from "../model/format.ts";
import type { Detail } from "../model/host.ts";
import type { Role } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { cssColour, heatImage, normalise } from "./heat.ts";

interface Props {
  detail: Detail;
  of: Role;
  zoomed: boolean;
  zoomTo: (around: [number, number] | undefined) => void;
}

const [MAX_WIDTH, MAX_HEIGHT] = [300, 128];

/** Square cells, unless that would leave a sliver. */
export function heatMapSize(rows: number, columns: number) {
  const cell = Math.min(MAX_WIDTH / columns, MAX_HEIGHT / rows);
  return { width: `${Math.max(columns * cell, 128)}px`, height: `${Math.max(rows * cell, 32)}px` };
}

/** The indices that a cell stands for, as Python would write them. */
function describeCell({ shape, index, origin, block }: Detail, cell: [number, number]): string {
  const sizes = [1, ...shape].slice(-2);
  const spans = ([0, 1] as const).map((axis) => {
    const start = origin[axis] + cell[axis] * block[axis];
    return block[axis] === 1 ? `${start}` : `${start}:${Math.min(start + block[axis], sizes[axis] ?? 0)}`;
  });
  return `[${[...index, ...spans.slice(shape.length < 2 ? 1 : 0)].join(", ")}]`;
}

export function HeatMap({ detail, of, zoomed, zoomTo }: Props) {
  const { precision } = useViewer();
  const { rows, columns, block, numbers } = detail;
  const [pointed, point] = useState<[number, number]>();
  const { image, limit } = useMemo(() => {
    const { levels, limit } = normalise(numbers);
    return { image: heatImage(levels, columns, of), limit };
  }, [numbers, columns, of]);
  const pooled = block[0] * block[1] > 1;
  const cell = pointed && pointed[0] < rows && pointed[1] < columns ? pointed : undefined;
  const number = cell && numbers[cell[0] * columns + cell[1]];

  function cellUnder(event: MouseEvent): [number, number] {
    const { left, top, width, height } = (event.currentTarget as Element).getBoundingClientRect();
    const along = (fraction: number, count: number) =>
      Math.max(0, Math.min(Math.floor(fraction * count), count - 1));
    return [along((event.clientY - top) / height, rows), along((event.clientX - left) / width, columns)];
  }

  function onClick(event: MouseEvent) {
    const [row, column] = cellUnder(event);
    if (pooled) zoomTo([Math.floor((row + 0.5) * block[0]), Math.floor((column + 0.5) * block[1])]);
    else zoomTo(undefined);
  }

  const scale = [-1, 0, 1].map((level) => cssColour(level, of)).join(", ");
  const idle = pooled
    ? `Largest of each ${block[0]} × ${block[1]}. Click to zoom.`
    : zoomed
      ? `From ${describeCell(detail, [0, 0])}. Click to go back.`
      : detail.index.length
        ? `[${detail.index.join(", ")}, :, :]`
        : "";
  return (
    <>
      {/* biome-ignore lint/a11y/useKeyWithClickEvents: zooming is to the place under the pointer */}
      <img
        class="nbt-heat"
        alt="Heat map"
        src={image}
        draggable={false}
        data-zoom={pooled ? "in" : zoomed ? "out" : undefined}
        style={heatMapSize(rows * block[0], columns * block[1])}
        onPointerMove={(event) => point(cellUnder(event))}
        onPointerLeave={() => point(undefined)}
        onClick={onClick}
      />
      <p class="nbt-scale">
        {formatNumber(-limit, precision)}
        <i style={{ background: `linear-gradient(to right, ${scale})` }} />
        {formatNumber(limit, precision)}
      </p>
      <p class="nbt-readout">
        {cell && number !== undefined ? (
          <code>
            {describeCell(detail, cell)} {pooled ? "largest" : "="} <b>{formatNumber(number, precision)}</b>
          </code>
        ) : (
          idle
        )}
      </p>
    </>
  );
}
