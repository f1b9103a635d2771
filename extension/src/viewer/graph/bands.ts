/** Lays open folds out as rows of bands, one row for each depth, across the same stretches as their boxes. */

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
/** Less than this holds no word. */
const NARROWEST = 30;

/** In pixels, cut to the view. Past `mostRows`, the outermost depths give way. */
export function bandsOf<T extends Span>(
  spans: T[],
  view: { x: number; width: number; scale: number },
  mostRows: number,
): Band<T>[] {
  const pixels = (x: number) => Math.max(0, Math.min(x - view.x, view.width)) * view.scale;
  const widestFirst = spans
    .map((span) => ({
      span,
      left: pixels(span.x),
      width: pixels(span.x + span.width) - pixels(span.x) - GAP,
    }))
    .filter(({ width }) => width >= NARROWEST)
    .sort((a, b) => b.width - a.width);
  const depths = [...new Set(widestFirst.map(({ span }) => span.depth))]
    .sort((a, b) => a - b)
    .slice(-mostRows);
  const bands: Band<T>[] = [];
  for (const { span, left, width } of widestFirst) {
    const row = depths.indexOf(span.depth);
    // Parallel branches lie one above the other, and only the widest gets the place.
    const isTaken = bands.some(
      (band) => band.row === row && band.left < left + width && left < band.left + band.width,
    );
    if (row >= 0 && !isTaken) bands.push({ span, row, left, width });
  }
  return bands.sort((a, b) => a.row - b.row || a.left - b.left);
}
