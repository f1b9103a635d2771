/** Places the labels of a zoomed-out graph's boxes. Each is a band as wide as its box, in a row by depth. */

export interface Span {
  x: number;
  width: number;
  depth: number;
}

export interface Band<T> {
  span: T;
  row: number;
  left: number;
  width: number;
}

const GAP = 2;
/** A narrower band has no room for a word, and is left out. */
const MIN_WIDTH = 30;

/** In pixels, cut to the view. If there are more depths than `maxRows`, the outermost are left out. */
export function bandsOf<T extends Span>(
  spans: T[],
  view: { x: number; width: number; scale: number },
  maxRows: number,
): Band<T>[] {
  const pixels = (x: number) => Math.max(0, Math.min(x - view.x, view.width)) * view.scale;
  const widestFirst = spans
    .map((span) => ({
      span,
      left: pixels(span.x),
      width: pixels(span.x + span.width) - pixels(span.x) - GAP,
    }))
    .filter(({ width }) => width >= MIN_WIDTH)
    .sort((a, b) => b.width - a.width);
  const depths = [...new Set(widestFirst.map(({ span }) => span.depth))]
    .sort((a, b) => a - b)
    .slice(-maxRows);
  const bands: Band<T>[] = [];
  for (const { span, left, width } of widestFirst) {
    const row = depths.indexOf(span.depth);
    // Parallel branches lie one above the other, so their bands would overlap. Keep the widest.
    const isTaken = bands.some(
      (band) => band.row === row && band.left < left + width && left < band.left + band.width,
    );
    if (row >= 0 && !isTaken) bands.push({ span, row, left, width });
  }
  return bands.sort((a, b) => a.row - b.row || a.left - b.left);
}
