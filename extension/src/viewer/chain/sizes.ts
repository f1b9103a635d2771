/** How large a picture's cells are. They are alike in every panel, so that shapes can be compared. */

import type { Panel, Row } from "../model/explanation.ts";
import { formatNumber, formatShape } from "../model/format.ts";

export interface Size {
  /** Of the whole panel, labels included. */
  panel: number;
  width: number;
  height: number;
  /** Whether a cell has room for its number. */
  digits: boolean;
}

/** In pixels, as chain.css draws them. */
const MAX_HEIGHT = 114;
const MIN_SIDE = 10;
const MAX_CELL = 26;
const LINE = 19;
const CHARACTER = 6.7;
const GAP = 8;
const SIGN = 18;
const BRACKET = 6;
/** A tensor with no more rows or columns than this always shows its numbers. */
const SMALL = 6;

function measure({ glance: preview, label, shape, part = "" }: Panel, precision: number, maxLabel: number) {
  const extent = Math.max(formatShape(shape ?? []).length, part.length) * 5.3;
  const labels = Math.max(Math.min(label.length * 6.5 + 4, maxLabel), extent);
  if ("missing" in preview) return { rows: 1, columns: 1, labels: Math.max(labels, 60), number: 0 };
  const lengths = "numbers" in preview && preview.numbers.map((n) => formatNumber(n, precision).length);
  const number = lengths ? Math.max(2, ...lengths) * CHARACTER + 8 : Number.POSITIVE_INFINITY;
  const { rows, columns } = preview;
  return {
    rows,
    columns,
    labels: rows * columns === 1 && lengths ? Math.max(labels, number) : labels,
    number,
  };
}

/** A sign is a symbol, words, or both: "Σ axis 0". */
export function splitSign(sign: string): [symbol: string, words: string] {
  return /^[a-z]/.test(sign) ? ["→", sign] : [sign.slice(0, 1), sign.slice(1).trim()];
}

const isBracket = (item: Row[number] | undefined) => item === "(" || item === ")";

export function signWidth(sign: string): number {
  return isBracket(sign) ? BRACKET : Math.max(SIGN, splitSign(sign)[1].length * 6);
}

export function cellSizes(row: Row, room: number, precision: number): (Size | undefined)[] {
  // In a long row, labels wrap.
  const maxLabel = row.length > 7 ? 80 : 170;
  const grids = row.map((item) =>
    typeof item === "string" ? undefined : measure(item, precision, maxLabel),
  );
  const signs = row.flatMap((item) => (typeof item === "string" ? signWidth(item) : []));
  const spare = signs.reduce((left, sign) => left - sign, room - GAP * row.length);
  const maxRows = Math.max(...grids.map((grid) => grid?.rows ?? 1));
  const sized = (side: number, digits: boolean) =>
    grids.map((grid) => {
      if (!grid) return undefined;
      const width = digits ? grid.number : Math.max(side, MIN_SIDE / grid.columns);
      const panel = Math.max(grid.labels, width * grid.columns);
      return { panel, width, height: Math.max(side, MIN_SIDE / grid.rows), digits };
    });
  const fits = (sizes: (Size | undefined)[]) =>
    sizes.reduce((sum, size) => sum + (size?.panel ?? 0), 0) <= spare;

  let side = Math.min(MAX_CELL, MAX_HEIGHT / maxRows);
  if (side >= LINE && fits(sized(side, true))) return sized(side, true);
  if (grids.every((grid) => !grid || (grid.rows <= SMALL && grid.columns <= SMALL && grid.number < room)))
    return sized(LINE, true);
  // Cells shrink no further than this. A row that still does not fit scrolls.
  const smallest = Math.min(side, 48 / Math.max(...grids.map((grid) => grid?.columns ?? 1)));
  while (side > smallest && !fits(sized(side, false))) side *= 0.95;
  return sized(side, false);
}

/** The places of a row's items, line by line. Only a row with digits breaks, and only before a sign. */
export function breakLines(row: Row, sizes: (Size | undefined)[], room: number): number[][] {
  const places = row.map((_, at) => at);
  if (!sizes.some((size) => size?.digits)) return [places];
  const starts = places.filter((at) => at === 0 || (typeof row[at] === "string" && !isBracket(row[at])));
  const widthAt = (at: number) => GAP + (sizes[at]?.panel ?? signWidth(String(row[at])));
  const lines: number[][] = [];
  for (const [nth, start] of starts.entries()) {
    const piece = places.slice(start, starts[nth + 1]);
    const line = lines.at(-1);
    if (line && [...line, ...piece].reduce((sum, at) => sum + widthAt(at), 0) <= room) line.push(...piece);
    else lines.push(piece);
  }
  return lines;
}
