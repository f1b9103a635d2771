/**
 * What the viewer draws of a scene: cards, the links between them, and a box for each open fold.
 * nbtensor/export/picture.py must agree with it.
 */

import type { Flow, Fold, Node } from "./scene.ts";
import { isFold, type Tape } from "./tape.ts";

export interface Card {
  id: string;
  item: Node | Fold;
  parent: string | null;
  at: number;
  /** For a leaf that is drawn small, below the only card that uses it: that card. */
  under?: string;
  /** One of several cards for the same leaf. */
  copy?: boolean;
}

export interface Link {
  source: string;
  target: string;
  at: number;
  carries: boolean;
  flows: Flow[];
  /** Not drawn: it only keeps its target to the right of its source. */
  ordering?: boolean;
}

export interface Picture {
  cards: Card[];
  links: Link[];
  boxes: Fold[];
  /** For each node and fold of the scene, itself or the shut fold that hides it. */
  owners: Map<string, string>;
}

/** A leaf that more cards use is repeated beside each of them. Its links would cross the whole picture. */
const MAX_USERS = 6;
const MAX_HANGING = 4;

export function drawPicture(tape: Tape, open: ReadonlySet<string>): Picture {
  const isOpen = (fold: Fold) => open.has(fold.id) && !fold.sealed;
  const owners = new Map<string, string>();
  const cards = new Map<string, Card>();
  const boxes: Fold[] = [];
  for (const item of [...tape.scene.nodes, ...tape.scene.folds]) {
    const owner = tape.ancestors(item).find((fold) => !isOpen(fold)) ?? item;
    owners.set(item.id, owner.id);
    if (owner !== item) continue;
    if (isFold(item) && isOpen(item)) boxes.push(item);
    else cards.set(item.id, { id: item.id, item, parent: item.parent, at: item.at });
  }
  const links = mergeEdges(tape, owners);
  hangLeaves(cards, links, tape.hasTensors);
  links.push(...orderOptimizers(tape, owners));
  return { cards: [...cards.values()], links, boxes, owners };
}

function mergeEdges(tape: Tape, owners: Map<string, string>): Link[] {
  const links = new Map<string, Link>();
  tape.scene.edges.forEach((edge, index) => {
    const source = owners.get(edge.source) ?? edge.source;
    const target = owners.get(edge.target) ?? edge.target;
    if (source === target) return;
    const key = source === edge.source && target === edge.target ? `${index}` : `${source} ${target}`;
    const link = links.get(key) ?? { source, target, at: edge.at, carries: false, flows: [] };
    link.at = Math.min(link.at, edge.at);
    link.carries ||= edge.carries;
    link.flows.push(...edge.flows);
    links.set(key, link);
  });
  return [...links.values()];
}

export function isLeaf(card: Card | undefined): boolean {
  return card?.item.kind === "leaf" || card?.item.kind === "parameter";
}

/** Hangs a parameter under the op that uses it, and a copy of a much-used leaf under each of its users. */
function hangLeaves(cards: Map<string, Card>, links: Link[], hasTensors: boolean): void {
  const incoming = Map.groupBy(links, (link) => link.target);
  const hanging = new Map<string, number>();
  const hangUnder = (user: Card) => {
    const count = (hanging.get(user.id) ?? 0) + 1;
    hanging.set(user.id, count);
    return count <= MAX_HANGING ? user.id : undefined;
  };
  for (const [id, outgoing] of Map.groupBy(links, (link) => link.source)) {
    const leaf = cards.get(id);
    if (!leaf || !isLeaf(leaf)) continue;
    const uses = [...Map.groupBy(outgoing, (link) => link.target)];
    uses.forEach(([target, own], index) => {
      const user = cards.get(target);
      if (!user) return;
      if (uses.length > MAX_USERS && index > 0) {
        const copy = `${id} at ${target}`;
        const at = Math.min(...own.map((link) => link.at));
        cards.set(copy, {
          id: copy,
          item: leaf.item,
          parent: user.parent,
          at,
          under: hangUnder(user),
          copy: true,
        });
        for (const link of own) link.source = copy;
      } else if (uses.length === 1 && user.parent === leaf.parent) {
        // On a tape of tensors, side inputs such as a loss's labels hang too, to keep the graph narrow.
        const isFedByOp = incoming.get(target)?.some(({ source }) => !isLeaf(cards.get(source)));
        if (leaf.item.kind === "parameter" || (hasTensors && isFedByOp)) leaf.under = hangUnder(user);
      }
    });
  }
}

/** Links that put an optimiser's step after the op before it. No edge does: it reads only `.grad`. */
function orderOptimizers(tape: Tape, owners: Map<string, string>): Link[] {
  return tape.scene.folds.flatMap((fold): Link[] => {
    if (fold.kind !== "optimizer" || fold.first === 0) return [];
    const source = owners.get(tape.itemOf(fold.first - 1).id);
    const target = owners.get(tape.itemOf(fold.first).id);
    if (!source || !target || source === target) return [];
    return [{ source, target, at: fold.at, carries: false, flows: [], ordering: true }];
  });
}
