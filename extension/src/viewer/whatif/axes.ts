export interface Axis {
  low: number;
  high: number;
  /** A number's place in pixels, and the number at a place. */
  at(number: number): number;
  read(place: number): number;
}

/** A linear axis that holds the finite ones of these numbers. */
export function axis(numbers: number[], [start, end]: [number, number]): Axis {
  const finite = numbers.filter(Number.isFinite);
  let [low, high] = finite.length ? [Math.min(...finite), Math.max(...finite)] : [0, 0];
  if (low === high) [low, high] = [low - (Math.abs(low) || 1), high + (Math.abs(high) || 1)];
  const pixels = (end - start) / (high - low);
  return {
    low,
    high,
    at: (number) => start + (number - low) * pixels,
    read: (place) => low + (place - start) / pixels,
  };
}

/** An SVG path with a gap at each point that is not finite. */
export function pathThrough(points: [number, number][]): string {
  const isDrawn = (i: number) => Number.isFinite(points[i]?.[1]);
  return points.map(([x, y], i) => (isDrawn(i) ? `${isDrawn(i - 1) ? "L" : "M"}${x},${y}` : "")).join("");
}
