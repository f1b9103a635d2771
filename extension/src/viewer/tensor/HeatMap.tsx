import { useMemo } from "preact/hooks";
import type { Detail } from "../model/host.ts";
import type { Role } from "../model/scene.ts";
import { type Cell, labelsOf } from "./framing.ts";
import { decode, heatImage, normalise } from "./heat.ts";
import { ImageView } from "./ImageView.tsx";

interface Props {
  detail: Detail;
  of: Role;
  /** In pixels, for the cells and their labels. */
  room: Room;
  marked: Cell | undefined;
  /** What a click does, for the pointer's shape. */
  /** Whether a click shows more. */
  zooms: boolean;
  point: (cell: Cell | undefined) => void;
  choose: (cell: Cell) => void;
}

export interface Room {
  width: number;
  height: number;
}

/** In pixels, as tensor.css draws them. */
const [GAP, LINE, LETTER, MAX_LABEL, MAX_CELL] = [2, 9, 5.8, 64, 28];

/** Square cells, unless that would leave a sliver. */
function heatMapSize(rows: number, columns: number, { width, height }: Room): Room {
  const cell = Math.min(width / columns, height / rows);
  return {
    width: Math.max(columns * cell, Math.min(128, width)),
    height: Math.max(rows * cell, Math.min(24 + 4 * rows, height * 0.75), 24),
  };
}

/** The number of tiles to a row at which they are largest, and their size. */
function tiling(count: number, aspect: number, { width, height }: Room) {
  const options = Array.from({ length: count }, (_, i) => {
    const [across, down] = [i + 1, Math.ceil(count / (i + 1))];
    return { across, side: Math.min(width / across - GAP, (height / down - GAP) * aspect) };
  });
  const { across, side } = options.reduce((best, option) => (option.side >= best.side ? option : best));
  return { across, size: { width: Math.floor(side), height: Math.max(Math.floor(side / aspect), 4) } };
}

function extent(labels: string[] | undefined): number {
  return labels ? Math.min(Math.max(...labels.map(({ length }) => length)) * LETTER + 6, MAX_LABEL) : 0;
}

/** Tiles or a single matrix, as colours or as images, with the labels of its rows and columns. */
export function HeatMap({ detail, of, room, marked, zooms, point, choose }: Props) {
  const { rows, columns, block, tiles, image, limit } = detail;
  const drawn = useMemo(() => {
    const all = detail.numbers ? normalise(detail.numbers, limit) : decode(detail.cells ?? "");
    return Array.from({ length: tiles?.count ?? 1 }, (_, tile) => {
      const levels = all.slice(tile * rows * columns, (tile + 1) * rows * columns);
      return { levels, source: image ? undefined : heatImage(levels, columns, of) };
    });
  }, [detail, of]);

  const [height, width] = [rows * block[0], columns * block[1]];
  const [above, beside] =
    tiles || detail.ranked ? [] : [labelsOf(detail, "columns"), labelsOf(detail, "rows")];
  const inner = { width: room.width - extent(beside), height: room.height - extent(above) * 0.8 };
  const grid = tiles && tiling(tiles.count, Math.min(Math.max(width / height, 0.25), 8), room);
  const size = grid?.size ?? heatMapSize(height, width, inner);
  // Labels are never left out. If they need more room, the inspector scrolls.
  if (beside) size.height = rows * Math.max(Math.min(inner.height / rows, MAX_CELL), LINE);
  if (above) {
    const wanted = beside ? Math.max(size.height / rows, 14) : MAX_CELL;
    size.width = columns * Math.max(Math.min(inner.width / columns, wanted), LINE);
  }

  function cellUnder(event: MouseEvent, tile: number): Cell {
    const { left, top, width, height } = (event.currentTarget as Element).getBoundingClientRect();
    const along = (fraction: number, count: number) =>
      Math.max(0, Math.min(Math.floor(fraction * count), count - 1));
    return [
      tile,
      along((event.clientY - top) / height, rows),
      along((event.clientX - left) / width, columns),
    ];
  }

  const names = labelsOf(detail, "tiles");
  const percent = (part: number, whole: number) => `${(100 * part) / whole}%`;
  return (
    <div class="nbt-matrix">
      {above && <Labels labels={above} side="above" depth={extent(above) * 0.8} marked={marked?.[2]} />}
      {beside && <Labels labels={beside} side="beside" depth={extent(beside)} marked={marked?.[1]} />}
      <div class="nbt-tiles" style={{ gridTemplateColumns: `repeat(${grid?.across ?? 1}, auto)` }}>
        {drawn.map(({ levels, source }, tile) => (
          // biome-ignore lint/a11y/useKeyWithClickEvents: the controls beside it do the same by keyboard
          // biome-ignore lint/a11y/noStaticElementInteractions: as above
          <div
            key={tile}
            class="nbt-heat"
            data-zooms={zooms}
            data-dead={tiles?.dead.includes(tiles.first + tile)}
            style={{ width: `${size.width}px`, height: `${size.height}px` }}
            onPointerMove={(event) => point(cellUnder(event, tile))}
            onPointerLeave={() => point(undefined)}
            onClick={(event) => choose(cellUnder(event, tile))}
          >
            {image ? (
              <ImageView
                file={image.files[tile] ?? ""}
                overlay={image.isUnder ? { levels, columns, of } : undefined}
              />
            ) : (
              <img alt="Heat map" src={source} draggable={false} />
            )}
            {tiles && size.width >= 40 && <small>{names?.[tile] ?? tiles.first + tile}</small>}
            {!tiles && marked && (
              <i
                class="nbt-mark"
                style={{
                  top: percent(marked[1], rows),
                  left: percent(marked[2], columns),
                  height: percent(1, rows),
                  width: percent(1, columns),
                }}
              />
            )}
          </div>
        ))}
      </div>
    </div>
  );
}

function Labels(props: { labels: string[]; side: "above" | "beside"; depth: number; marked?: number }) {
  const { labels, side, depth, marked } = props;
  return (
    <div class="nbt-labels" data-side={side} style={{ "--depth": `${depth}px` }}>
      {labels.map((label, at) => (
        <div key={at} data-marked={at === marked}>
          <span title={label}>{label}</span>
        </div>
      ))}
    </div>
  );
}
