/** Keeps the labels on a step's edges clear of each other, and of the cards where there is room. */

import type { Point, Rect } from "./routes.ts";

/** A label's size, the middle of its edge, and the offset from there that suits it best. */
export interface Label {
  width: number;
  height: number;
  middle: Point;
  offset: Point;
}

const GAP = 2;
/** What covering a square pixel costs, where moving a pixel away from the edge costs 1. */
const [ON_LABEL, ON_CARD] = [100, 0.25];

function overlap(a: Rect, b: Rect): number {
  const across = Math.min(a.x + a.width, b.x + b.width) - Math.max(a.x, b.x) + GAP;
  const down = Math.min(a.y + a.height, b.y + b.height) - Math.max(a.y, b.y) + GAP;
  return Math.max(0, across) * Math.max(0, down);
}

/** Each label's offset from the middle of its edge. `fixed` are labels that are placed already. */
export function placeLabels(labels: Label[], cards: Rect[], fixed: Rect[]): Point[] {
  const taken = [...fixed];
  return labels.map(({ width, height, middle, offset }) => {
    const rectAt = ({ x, y }: Point): Rect => ({
      x: middle.x + x - width / 2,
      y: middle.y + y - height / 2,
      width,
      height,
    });
    const reach = 2 + labels.length;
    const near = cards.filter(
      (card) => card.x < middle.x + 3 * width && card.x + card.width > middle.x - 3 * width,
    );
    let best = { at: offset, cost: Number.POSITIVE_INFINITY };
    for (let row = -reach; row <= reach; row++) {
      for (const column of [0, -1, 1, -2, 2]) {
        const at = { x: offset.x + (column * (width + GAP)) / 2, y: offset.y + (row * (height + GAP)) / 2 };
        const covered = (rects: Rect[]) => rects.reduce((sum, rect) => sum + overlap(rectAt(at), rect), 0);
        const distance = Math.hypot(at.x - offset.x, at.y - offset.y);
        const cost = ON_LABEL * covered(taken) + ON_CARD * covered(near) + (distance * distance) / 10;
        if (cost < best.cost) best = { at, cost };
      }
    }
    taken.push(rectAt(best.at));
    return best.at;
  });
}
