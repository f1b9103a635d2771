/** Places a picture's cards and boxes, left to right. */

import type { ElkNode } from "elkjs/lib/elk-api.js";
import { type Card, drawPicture } from "../model/picture.ts";
import type { Fold } from "../model/scene.ts";
import type { Tape } from "../model/tape.ts";
import { headingWidth, PICKER_WIDTH } from "./Box.tsx";
import { type CardContent, contentOf } from "./cardContent.ts";
import { runElk } from "./elk.ts";
import { type Point, type Rect, type Route, routeLinks } from "./routes.ts";
import { wrapped } from "./wrap.ts";

export type PlacedCard = Card & CardContent & Rect;
/** `at` is when the first thing inside it appears, and `heading` is how far across its title reaches. */
export type PlacedBox = Rect & { fold: Fold; at: number; heading: number };

export interface Drawing {
  tape: Tape;
  open: ReadonlySet<string>;
  owners: Map<string, string>;
  cards: Map<string, PlacedCard>;
  boxes: PlacedBox[];
  routes: Route[];
  width: number;
  height: number;
  /** The fold whose opening or shutting led to this drawing. */
  changed?: string;
  /** Whether a long chain was broken into rows. */
  isWrapped?: boolean;
}

const HANGING_DROP = 30;
const HANGING_GAP = 8;
/** A hanging row may reach this far into the gaps on either side. */
const OVERHANG = 6;
/** Network simplex gives the straightest lines, but takes seconds on hundreds of nodes. */
const MAX_FOR_SIMPLEX = 60;

export async function layOut(
  tape: Tape,
  open: ReadonlySet<string>,
  precision: number,
  changed?: string,
): Promise<Drawing> {
  const picture = drawPicture(tape, open);
  const cards = new Map<string, PlacedCard>(
    picture.cards.map((card) => [card.id, { ...card, ...contentOf(card, tape, precision), x: 0, y: 0 }]),
  );
  const hanging = Map.groupBy(cards.values(), (card) => card.under);
  const standing = hanging.get(undefined) ?? [];
  const shared = {
    "elk.layered.nodePlacement.strategy":
      cards.size <= MAX_FOR_SIMPLEX ? "NETWORK_SIMPLEX" : "LINEAR_SEGMENTS",
    "elk.layered.spacing.nodeNodeBetweenLayers": tape.hasTensors ? "36" : "52",
    "elk.layered.spacing.edgeNodeBetweenLayers": "8",
    "elk.spacing.nodeNode": "26",
    "elk.spacing.edgeNode": "18",
    "elk.edgeRouting": "POLYLINE",
    "elk.layered.nodePlacement.favorStraightEdges": "true",
  };
  const root: ElkNode = {
    id: "root",
    children: [],
    layoutOptions: {
      ...shared,
      "elk.algorithm": "layered",
      "elk.direction": "RIGHT",
      "elk.hierarchyHandling": "INCLUDE_CHILDREN",
      "elk.padding": "[top=0,left=0,bottom=0,right=0]",
      "elk.json.shapeCoords": "ROOT",
      "elk.json.edgeCoords": "ROOT",
    },
    edges: picture.links.flatMap(({ source, target }, index) =>
      cards.get(source)?.under
        ? []
        : [{ id: `${index}`, sources: [`${source} out`], targets: [`${target} in`] }],
    ),
  };
  const containers = new Map<string | null, ElkNode>([[null, root]]);
  for (const { id, parent } of picture.boxes) {
    const layoutOptions = { ...shared, "elk.padding": "[top=36,left=14,bottom=14,right=14]" };
    const box = { id, children: [], layoutOptions };
    containers.set(id, box);
    containers.get(parent)?.children?.push(box);
  }
  for (const card of standing) containers.get(card.parent)?.children?.push(block(card, hanging.get(card.id)));

  const result = await runElk(root);
  const rects = rectsOf(result);
  for (const card of standing) {
    const rect = rects.get(card.id);
    if (rect) placeBlock(rect, card, hanging.get(card.id) ?? []);
  }
  const bends = new Map<number, Point[]>(
    result.edges?.map((edge) => [
      Number(edge.id),
      edge.sections?.flatMap((part) => part.bendPoints ?? []) ?? [],
    ]),
  );
  const appears = new Map<string, number>();
  for (const card of cards.values()) {
    const inside = tape.folds.get(card.parent ?? "");
    for (const { id } of inside ? [...tape.ancestors(inside), inside] : []) {
      appears.set(id, Math.min(card.at, appears.get(id) ?? card.at));
    }
  }
  const boxes = picture.boxes.flatMap((fold) => {
    const rect = rects.get(fold.id);
    if (!rect) return [];
    const heading = Math.min(headingWidth(fold), rect.width - (fold.count ? PICKER_WIDTH + 8 : 4));
    return [{ ...rect, fold, heading, at: appears.get(fold.id) ?? fold.at }];
  });
  const routes = routeLinks(picture.links, cards, bends);
  const { width = 0, height = 0 } = result;
  const drawing = { tape, open, owners: picture.owners, cards, boxes, routes, width, height, changed };
  // A live graph grows at each step, and its cards would jump from row to row.
  return tape.hasTensors && !tape.scene.session ? wrapped(drawing) : drawing;
}

function rowWidth(row: PlacedCard[]): number {
  return row.reduce((sum, card) => sum + card.width + HANGING_GAP, -HANGING_GAP);
}

/** ELK sees a card and those hanging under it as one node, which keeps the main line straight. */
function block(card: PlacedCard, row: PlacedCard[] = []): ElkNode {
  const width = Math.max(card.width, rowWidth(row) - 2 * OVERHANG);
  const y = card.height / 2;
  return {
    id: card.id,
    width,
    height: card.height + Math.max(0, ...row.map(({ height }) => height + HANGING_DROP)),
    layoutOptions: { "elk.portConstraints": "FIXED_POS" },
    ports: [
      { id: `${card.id} in`, x: 0, y, layoutOptions: { "elk.port.side": "WEST" } },
      { id: `${card.id} out`, x: width, y, layoutOptions: { "elk.port.side": "EAST" } },
    ],
  };
}

function placeBlock(rect: Rect, card: PlacedCard, row: PlacedCard[]): void {
  card.x = rect.x + (rect.width - card.width) / 2;
  card.y = rect.y;
  let x = rect.x + (rect.width - rowWidth(row)) / 2;
  for (const small of row) {
    small.x = x;
    small.y = rect.y + card.height + HANGING_DROP;
    x += small.width + HANGING_GAP;
  }
}

function rectsOf(root: ElkNode): Map<string, Rect> {
  const rects = new Map<string, Rect>();
  const queue = [root];
  for (const { id, x = 0, y = 0, width = 0, height = 0, children = [] } of queue) {
    rects.set(id, { x, y, width, height });
    queue.push(...children);
  }
  return rects;
}
