/** Breaks a chain of cards that is too long for a notebook into rows, as text is broken into lines. */

import type { Drawing, PlacedBox, PlacedCard } from "./layout.ts";
import type { Point, Rect, Route } from "./routes.ts";

/** A wider drawing is wrapped, to the first of `WIDTHS` for which that takes few enough rows. */
const TOO_WIDE = 1400;
const WIDTHS = [1200, 1300, TOO_WIDE];
const MAX_ROWS = 3;
/** So many links may go from one row to the next. */
const MAX_CROSSING = 2;
const [ROW_GAP, LANE] = [30, 7];
/** The room at each end of a row in which links turn. */
const TURN = 20;

const right = ({ x, width }: Rect) => x + width;
const bottom = ({ y, height }: Rect) => y + height;

/** What lies between two cuts, and how far it moves. */
interface Row {
  left: number;
  right: number;
  top: number;
  bottom: number;
  dx: number;
  dy: number;
}

/** The drawing in two or three rows, or as it is if it fits, or is no chain. Only one box's content wraps. */
export function wrapped(drawing: Drawing): Drawing {
  if (drawing.width <= TOO_WIDE || drawing.width > MAX_ROWS * TOO_WIDE) return drawing;
  const around = drawing.boxes.filter(({ width }) => 2 * width > drawing.width);
  const frame = around.at(-1) ?? { x: 0, y: 0, width: drawing.width, height: drawing.height };
  const parts: Rect[] = [...drawing.cards.values(), ...drawing.boxes.filter((box) => !around.includes(box))];
  const inside = parts.filter((part) => part.x < right(frame) && right(part) > frame.x);
  const isWithin = ({ x, y }: Point) => x >= frame.x && y >= frame.y && y <= bottom(frame);
  const passesBy = ({ points }: Route) =>
    (points[0]?.x ?? 0) < frame.x && (points.at(-1)?.x ?? 0) > right(frame);
  if (!inside.every(isWithin) || drawing.routes.some(passesBy)) return drawing;

  const pieces = uncuttable(inside, drawing.routes);
  const length = (pieces.at(-1)?.right ?? 0) - (pieces[0]?.left ?? 0);
  const room = WIDTHS.map((width) => width - (drawing.width - length) - 2 * TURN).find(
    (room) =>
      fill(pieces, room).length <= MAX_ROWS && pieces.every((piece) => piece.right - piece.left <= room),
  );
  const count = room === undefined ? 1 : fill(pieces, room).length;
  if (count < 2) return drawing;
  // Make the rows about equally long.
  let even = length / count;
  while (fill(pieces, even).length > count) even += 10;
  return inRows(drawing, fill(pieces, even), frame, around);
}

/** The stretches between the gaps that few links cross, from left to right. */
function uncuttable(parts: Rect[], routes: Route[]): Row[] {
  const pieces: Row[] = [];
  for (const part of parts.toSorted((a, b) => a.x - b.x)) {
    const piece = { left: part.x, right: right(part), top: part.y, bottom: bottom(part), dx: 0, dy: 0 };
    const last = pieces.at(-1);
    const crossing = routes.filter((route) => last && crosses(route, (last.right + part.x) / 2));
    if (last && (part.x - last.right < 12 || crossing.length > MAX_CROSSING)) extend(last, piece);
    else pieces.push(piece);
  }
  return pieces;
}

function crosses({ points, upward }: Route, x: number): boolean {
  return !upward && (points[0]?.x ?? x) < x && x < (points.at(-1)?.x ?? x);
}

function extend(row: Row, piece: Row): void {
  row.right = Math.max(row.right, piece.right);
  row.top = Math.min(row.top, piece.top);
  row.bottom = Math.max(row.bottom, piece.bottom);
}

function fill(pieces: Row[], room: number): Row[] {
  const rows: Row[] = [];
  for (const piece of pieces) {
    const row = rows.at(-1);
    if (row && piece.right - row.left <= room) extend(row, piece);
    else rows.push({ ...piece });
  }
  return rows;
}

function inRows(drawing: Drawing, rows: Row[], frame: Rect, around: PlacedBox[]): Drawing {
  const [first, last] = [rows[0], rows.at(-1)];
  if (!first || !last) return drawing;
  // A link that passes over or under the cards takes room too.
  for (const { x, y } of drawing.routes.flatMap(({ points }) => points)) {
    const row = rows.find((row) => row.left <= x && x <= row.right);
    if (row) extend(row, { ...row, top: y, bottom: y });
  }
  const lowest = Math.max(...rows.map((row) => row.bottom));
  rows.forEach((row, i) => {
    const above = rows[i - 1];
    row.dx = first.left + TURN - row.left;
    row.dy = above ? above.bottom + above.dy + ROW_GAP - row.top : 0;
  });
  const widened = Math.max(...rows.map((row) => row.right + row.dx)) + TURN - last.right;
  const lengthened = Math.max(0, last.bottom + last.dy - lowest);

  const rowAt = (x: number) =>
    rows.findLastIndex((row, i) => !i || x > ((rows[i - 1]?.right ?? 0) + row.left) / 2);
  function moved<Placed extends Point>(placed: Placed): Placed {
    const { x, y } = placed;
    if (x < frame.x) return placed;
    const { dx, dy } = x >= right(frame) ? { dx: widened, dy: last?.dy ?? 0 } : (rows[rowAt(x)] as Row);
    return { ...placed, x: x + dx, y: y + dy };
  }

  const lanes = rows.map(() => 0);
  /** From the end of a row, back through the gap under it, to the start of the next. */
  function lineBreak(index: number, y: number): Point[] {
    const [row, next] = [rows[index], rows[index + 1]] as [Row, Row];
    const lane = (lanes[index] ?? 0) * LANE;
    lanes[index] = (lanes[index] ?? 0) + 1;
    const [end, start] = [row.right + row.dx + TURN - lane, next.left + next.dx - TURN + lane];
    const between = row.bottom + row.dy + ROW_GAP / 2 - lane;
    return [
      { x: end, y: y + row.dy, corner: true },
      { x: end, y: between, corner: true },
      { x: start, y: between, corner: true },
      { x: start, y: y + next.dy, corner: true },
    ];
  }
  const routes = drawing.routes.map((route) => ({
    ...route,
    points: route.points.flatMap((point, i) => {
      const before = route.points[i - 1] ?? point;
      const breaks: Point[] = [];
      for (let row = rowAt(before.x); row < rowAt(point.x); row++) {
        const points = lineBreak(row, before.y);
        (points[3] as Point).y += point.y - before.y;
        breaks.push(...points);
      }
      return [...breaks, moved(point)];
    }),
  }));

  const cards = new Map<string, PlacedCard>([...drawing.cards].map(([id, card]) => [id, moved(card)]));
  const boxes = drawing.boxes.map((box) =>
    around.includes(box)
      ? { ...box, width: box.width + widened, height: box.height + lengthened }
      : moved(box),
  );
  const height = Math.max(...[...cards.values(), ...boxes].map(bottom));
  return { ...drawing, cards, boxes, routes, width: drawing.width + widened, height, isWrapped: true };
}
