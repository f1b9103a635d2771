import { useMemo, useState } from "preact/hooks";
import { counted, formatNumber, toReal } from "../model/format.ts";
import type { Detail, Framing, Text } from "../model/host.ts";
import type { Role } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import {
  axisName,
  type Cell,
  cellOf,
  describeCell,
  describeLayout,
  elementAt,
  isReduction,
  labelsOf,
  tokenText,
} from "./framing.ts";
import { HeatMap, type Room } from "./HeatMap.tsx";
import { cssColour, decode, heatImage, normalise } from "./heat.ts";
import { NumberTable } from "./NumberTable.tsx";
import type { Picked } from "./picked.ts";
import { Scale } from "./Scale.tsx";
import { TokenText } from "./TokenText.tsx";

interface Props {
  detail: Detail;
  of: Role;
  room: Room;
  /** The row and column of an element to point out. */
  at: [number, number] | undefined;
  frame: (framing: Framing) => void;
  /** Attention weights are no value on the tape, so they have no element to pick. */
  picked: Picked | undefined;
}

const MAX_IN_TABLE = 36;
/** `MAX_TILES` of nbtensor/view/detail.py. */
const PAGE = 64;

/** One answer about a tensor as a picture, with its key and a read-out. All its words are about that answer. */
export function Figure({ detail, of, room, at, frame, picked }: Props) {
  const { precision } = useViewer();
  const { rows, columns, block, origin, layout, shape, numbers, tiles, image } = detail;
  const [pointed, point] = useState<Cell>();
  const isPooled = block[0] * block[1] > 1;
  const sizeOf = (use: "rows" | "columns" | "colour") => shape[layout.indexOf(use)] ?? 1;
  const isZoomed = !isPooled && (rows < sizeOf("rows") || columns < sizeOf("columns"));
  const wanted: Cell | undefined =
    pointed ??
    (picked?.index && cellOf(detail, picked.index)) ??
    (at && !isPooled ? [0, at[0] - origin[0], at[1] - origin[1]] : undefined);
  const isInside = (cell: Cell) =>
    [tiles?.count ?? 1, rows, columns].every((size, i) => (cell[i] ?? 0) >= 0 && (cell[i] ?? 0) < size);
  const cell = wanted && isInside(wanted) ? wanted : undefined;
  const flat = cell && (cell[0] * rows + cell[1]) * columns + cell[2];
  const number = flat === undefined ? undefined : numbers?.[flat];
  const reduction = layout.find(isReduction);

  function choose([tile, row, column]: Cell) {
    const middle = (cell: number, side: 0 | 1) => Math.floor((cell + 0.5) * block[side]);
    if (tiles) frame({ layout: layout.map((use) => (use === "tiles" ? tiles.first + tile : use)) });
    else if (isPooled) frame({ layout, around: [middle(row, 0), middle(column, 1)] });
    else pick(elementAt(detail, [tile, row, column]));
  }

  function pick(element: number[] | undefined) {
    if (element) picked?.toggle(element);
  }
  /** A ranking has single columns, even where the picture's cells are blocks. */
  const pickRanked = (position: number) =>
    pick(elementAt({ ...detail, block: [1, 1], origin: [0, 0] }, [0, 0, position]));

  const side = (use: "rows" | "columns") => ({
    name: detail.axes[layout.indexOf(use)],
    labels: labelsOf(detail, use),
  });
  const isTable =
    numbers && !tiles && !image && !isPooled && sizeOf("colour") === 1 && numbers.length <= MAX_IN_TABLE;
  const hint = tiles
    ? "Click a tile to open it."
    : isPooled
      ? `${image && !image.isUnder ? "" : `Largest of each ${block.join(" × ")}. `}Click to zoom.`
      : isZoomed && `From ${describeCell(detail, [0, 0, 0])}.`;
  const words = describeLayout(detail);
  const isDead = cell && tiles?.dead.includes(tiles.first + cell[0]);
  return (
    <>
      {detail.heads && <Heads detail={detail} heads={detail.heads} of={of} frame={frame} />}
      {isTable ? (
        <NumberTable
          {...{ numbers, columns, of }}
          limit={detail.limit}
          down={layout.includes("rows") ? side("rows") : undefined}
          across={side("columns")}
          marked={cell?.slice(1)}
          pick={picked && elementAt(detail, [0, 0, 0]) && ((row, column) => choose([0, row, column]))}
        />
      ) : (
        <>
          {detail.ranked && <Ranked ranked={detail.ranked} low={detail.range[0]} of={of} pick={pickRanked} />}
          <HeatMap
            {...{ detail, of, point, choose }}
            room={detail.ranked ? { ...room, height: 24 } : room}
            marked={cell}
            zooms={Boolean(tiles) || isPooled}
          />
          <div class="nbt-key">
            <Scale detail={detail} of={of} />
            {tiles && <Pages detail={detail} tiles={tiles} frame={frame} />}
          </div>
        </>
      )}
      <p class="nbt-readout">
        {cell ? (
          <code>
            {describeCell(detail, cell)}
            {number !== undefined && (
              <>
                {` ${isPooled || sizeOf("colour") > 1 ? `largest ${reduction ?? ""}`.trim() : (reduction ?? "=")} `}
                <b>{formatNumber(number, precision)}</b>
              </>
            )}
            {isDead && " dead"}
          </code>
        ) : (
          [words && `${words}.`, hint].filter(Boolean).join(" ")
        )}{" "}
        {isZoomed && (
          <button type="button" class="nbt-link" onClick={() => frame({ layout })}>
            Zoom out
          </button>
        )}
      </p>
    </>
  );
}

/** One example's tokens, each coloured by its part of the tensor. Token ids themselves get no colour. */
export function TextFigure({
  detail,
  text,
  of,
  isIds,
}: {
  detail: Detail;
  text: Text;
  of: Role;
  isIds: boolean;
}) {
  const { precision } = useViewer();
  const [pointed, point] = useState<number>();
  const { axis, index, how, tokens, numbers } = text;
  const layout = index.map((at, other) => at ?? (other === axis ? "rows" : (how ?? "rows")));
  const peak = Math.max(0, ...numbers.map((each) => Math.abs(toReal(each))).filter(Number.isFinite));
  const key = !isIds && `the strongest colour is ${formatNumber(peak, precision)}`;
  const words = [describeLayout({ ...detail, layout }), key].filter(Boolean).join("; ");
  const number = pointed === undefined ? undefined : numbers[pointed];
  return (
    <div class="nbt-text-figure">
      <TokenText tokens={tokens} numbers={isIds ? undefined : numbers} of={of} point={point} />
      <p class="nbt-readout">
        {pointed !== undefined && number !== undefined ? (
          <code>
            {axisName(detail, axis)} {pointed} “{tokenText(tokens[pointed] ?? "").trim()}” {how ?? "="}{" "}
            <b>{formatNumber(number, precision)}</b>
          </code>
        ) : (
          words
        )}
      </p>
    </div>
  );
}

/** A value's bars start at its least element, so that the likeliest class has the longest. */
function Ranked(props: {
  ranked: NonNullable<Detail["ranked"]>;
  low: number;
  of: Role;
  pick: (position: number) => void;
}) {
  const { ranked, low, of, pick } = props;
  const { precision } = useViewer();
  const start = of === "data" ? Math.min(low, 0) : 0;
  const levels = normalise(ranked.map(([, , number]) => toReal(number) - start));
  return (
    <ol class="nbt-ranked" aria-label={of === "data" ? "Greatest" : "Largest in magnitude"}>
      {ranked.map(([position, label, number], i) => {
        const level = levels[i] ?? 0;
        const colour = cssColour(Number.isFinite(level) ? Math.sign(level) : level, of, 0.35);
        const length = `${100 * (Number.isFinite(level) ? Math.abs(level) : 1)}%`;
        return (
          // biome-ignore lint/a11y/useKeyWithClickEvents: an index can be typed instead
          <li key={position} onClick={() => pick(position)}>
            <code>{position}</code>
            <span style={{ background: `linear-gradient(${colour} 0 0) 0 / ${length} no-repeat` }}>
              {label}
            </span>
            <code>{formatNumber(number, precision)}</code>
          </li>
        );
      })}
    </ol>
  );
}

function Heads({
  detail,
  heads,
  of,
  frame,
}: Pick<Props, "detail" | "of" | "frame"> & { heads: NonNullable<Detail["heads"]> }) {
  const { axis, columns, cells } = heads;
  const sources = useMemo(() => {
    const [levels, count] = [decode(cells), Math.min(detail.shape[axis] ?? 1, cells.length)];
    const each = levels.length / count;
    return Array.from({ length: count }, (_, i) =>
      heatImage(levels.slice(i * each, (i + 1) * each), columns, of),
    );
  }, [cells, columns, of]);
  return (
    <div class="nbt-heads">
      {sources.map((source, head) => (
        <button
          key={head}
          type="button"
          title={`${axisName(detail, axis)} ${head}`}
          aria-pressed={head === detail.layout[axis]}
          onClick={() => frame({ layout: detail.layout.with(axis, head) })}
        >
          <img alt={`${axisName(detail, axis)} ${head}`} src={source} />
        </button>
      ))}
    </div>
  );
}

function Pages({
  detail,
  tiles,
  frame,
}: Pick<Props, "detail" | "frame"> & { tiles: NonNullable<Detail["tiles"]> }) {
  const { first, count, allDead } = tiles;
  const { layout, shape } = detail;
  const size = shape[layout.indexOf("tiles")] ?? count;
  const turn = (firstTile: number, name: string, sign: string) => (
    <button
      type="button"
      aria-label={name}
      disabled={firstTile < 0 || firstTile >= size}
      onClick={() => frame({ layout, firstTile: firstTile || undefined })}
    >
      {sign}
    </button>
  );
  return (
    <p class="nbt-pages">
      {allDead > 0 && (
        <b title={`Zero in the whole tensor, out of ${counted(size, "tile")}`}>{allDead} dead</b>
      )}
      {count < size && (
        <>
          {turn(first - PAGE, "Earlier tiles", "‹")}
          {first}–{first + count - 1}
          {turn(first + PAGE, "Later tiles", "›")}
        </>
      )}
    </p>
  );
}
