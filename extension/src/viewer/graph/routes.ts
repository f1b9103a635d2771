/** The curve of each link, between cards that have been placed. */

import type { Link } from "../model/picture.ts";

export interface Point {
  x: number;
  y: number;
  /** On a route, a right angle between two straight stretches. */
  corner?: boolean;
}

export interface Rect extends Point {
  width: number;
  height: number;
}

export interface Route extends Link {
  key: number;
  /** From the source to the target. */
  points: Point[];
  /** It goes up from a hanging card, not left to right. */
  upward: boolean;
  /** It is the lower of several into one card, so its label goes below it. */
  lower: boolean;
}

const SPREAD = 16;
export const ARROW = 7;
const CORNER_RADIUS = 8;

export function routeLinks(
  links: Link[],
  cards: ReadonlyMap<string, Rect & { under?: string; stackOffset: number }>,
  bends: ReadonlyMap<number, Point[]>,
): Route[] {
  const ends = links.flatMap((link, key) => {
    const [source, target] = [cards.get(link.source), cards.get(link.target)];
    if (!source || !target || link.ordering) return [];
    const upward = source.under !== undefined;
    const start = upward
      ? { x: source.x + source.width / 2, y: source.y }
      : side(source, source.width + source.stackOffset);
    const end = upward ? { x: target.x + target.width / 2, y: target.y + target.height } : side(target, 0);
    // Drop bends that lie right beside an end. They would pull the line back after its end is spread out.
    const between = (bends.get(key) ?? []).filter((bend) => !isBeside(bend, start) && !isBeside(bend, end));
    const route: Route = { ...link, key, points: [start, ...between, end], upward, lower: false };
    return [
      {
        route,
        start,
        end,
        source,
        target,
        after: between[0] ?? { ...end },
        before: between.at(-1) ?? { ...start },
      },
    ];
  });

  const entering = Map.groupBy(ends, ({ route }) => `${route.target} ${route.upward}`);
  const leaving = Map.groupBy(ends, ({ route }) => route.source);
  for (const group of entering.values()) {
    group.sort((a, b) => (a.route.upward ? a.before.x - b.before.x : a.before.y - b.before.y));
    group.forEach(({ route, end, target }, i) => {
      if (route.upward) end.x += offset(i, group.length, target.width - 30, 3 * SPREAD);
      else end.y += offset(i, group.length, target.height - 24, SPREAD);
      route.lower = i > (group.length - 1) / 2;
    });
  }
  for (const group of leaving.values()) {
    group.sort((a, b) => a.after.y - b.after.y);
    group.forEach(({ route, start, source }, i) => {
      start[route.upward ? "x" : "y"] += offset(i, group.length, source.height - 24, SPREAD);
    });
  }
  // Spreading one end would tilt a level link, so move the other end too if no link shares that side.
  for (const { route, start, end } of ends) {
    if (route.upward || Math.abs(rise(route)) > SPREAD) continue;
    if (!route.points.slice(1, -1).every(({ y }) => Math.abs(y - start.y) <= SPREAD)) continue;
    if (leaving.get(route.source)?.length === 1) start.y = end.y;
    else if (entering.get(`${route.target} false`)?.length === 1) end.y = start.y;
    route.points = [start, end];
  }
  return ends.map(({ route }) => route);
}

/** How far above its source a route ends. */
export function rise({ points }: Route): number {
  return (points[0]?.y ?? 0) - (points.at(-1)?.y ?? 0);
}

function isBeside(a: Point, b: Point): boolean {
  return Math.abs(a.y - b.y) < 2 && Math.abs(a.x - b.x) < 2 * SPREAD;
}

function side(rect: Rect, dx: number): Point {
  return { x: rect.x + dx, y: rect.y + rect.height / 2 };
}

function offset(index: number, count: number, room: number, gap: number): number {
  return (index - (count - 1) / 2) * Math.min(gap, room / Math.max(count - 1, 1));
}

/** Where the rounding of a corner ends, on the way to another point. */
function towards(corner: Point, other: Point): string {
  const [dx, dy] = [other.x - corner.x, other.y - corner.y];
  const share = Math.min(CORNER_RADIUS / (Math.hypot(dx, dy) || 1), 0.5);
  return `${corner.x + dx * share},${corner.y + dy * share}`;
}

/** A route's line and arrowhead, pointing at its target or, when `reversed`, at its source. */
export function svgPaths({ points, upward }: Route, reversed: boolean): { line: string; head: string } {
  const along = reversed ? points.toReversed() : [...points];
  const tip = along.pop() ?? { x: 0, y: 0 };
  const sign = reversed ? -1 : 1;
  const [dx, dy] = upward ? [0, -sign] : [sign, 0];
  const base: Point = { x: tip.x - dx * (ARROW + 2), y: tip.y - dy * (ARROW + 2) };
  const line = [...along, base].map((to, i, all) => {
    const [from, next] = [along[i - 1], all[i + 1]];
    if (!from) return `M${to.x},${to.y}`;
    if (to.corner && next) return `L${towards(to, from)}Q${to.x},${to.y} ${towards(to, next)}`;
    if (from.corner) return `L${to.x},${to.y}`;
    const middle = { x: (from.x + to.x) / 2, y: (from.y + to.y) / 2 };
    const controls = upward
      ? `${from.x},${middle.y} ${to.x},${middle.y}`
      : `${middle.x},${from.y} ${middle.x},${to.y}`;
    return `C${controls} ${to.x},${to.y}`;
  });
  const wing = ARROW / 2;
  const corner = (x: number, y: number) => `${base.x + x},${base.y + y}`;
  const corners = [
    corner(dx * ARROW, dy * ARROW),
    corner(dy * wing, dx * wing),
    corner(-dy * wing, -dx * wing),
  ];
  const head = `M${corners.join("L")}Z`;
  return { line: line.join(""), head };
}
