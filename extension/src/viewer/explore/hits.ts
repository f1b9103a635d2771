/** What a search finds, and how the viewer goes there. */

import type { Fold, Node } from "../model/scene.ts";
import { isFold, type Tape } from "../model/tape.ts";
import { opOf } from "../source/locate.ts";
import type { ViewerState } from "../state.ts";
import { reveal, revealFold } from "./moves.ts";

/** A name that nbtensor/view/search.py found, with one of the `count` ops that it names. */
export interface Hit {
  kind: "op" | "leaf" | "group";
  title: string;
  detail: string;
  op: number;
  count: number;
}

export interface Found {
  hits: Hit[];
  more: number;
  /** Whether some groups could not be searched. */
  partial?: boolean;
}

declare module "../model/host.ts" {
  interface Requests {
    search: { request: { text: string; start: number }; answer: Found };
  }
}

const MAX_HITS = 40;

/** The first op of the turn that is open, where a search starts. */
export function searchStart({ drawing }: ViewerState): number {
  return drawing.value.boxes.find(({ fold }) => fold.turn)?.fold.first ?? 0;
}

/** What can be found with no kernel, in the same order. */
export function hitsInScenes(tapes: Tape[], text: string, start: number): Found {
  const wanted = text.toLowerCase();
  const best = new Map<string, { hit: Hit; rank: number }>();
  for (const tape of tapes) {
    for (const item of [...tape.scene.folds, ...tape.scene.nodes]) {
      for (const hit of hitsOf(tape, item)) {
        if (!`${hit.title} ${hit.detail}`.toLowerCase().includes(wanted)) continue;
        const key = `${hit.kind} ${hit.title} ${hit.detail}`;
        const order = (op: number) => (op < start ? op + tape.scene.opSites.length : op);
        if (order(hit.op) >= order(best.get(key)?.hit.op ?? Number.POSITIVE_INFINITY)) continue;
        const isExact = `.${hit.title}`.toLowerCase().endsWith(`.${wanted}`);
        const setsWeight = hit.kind === "op" && item.values.some((i) => tape.value(i).kind !== "result");
        best.set(key, { hit, rank: (isExact ? 0 : 2) + Number(setsWeight) });
      }
    }
  }
  const ranked = [...best.values()].sort((a, b) => a.rank - b.rank || a.hit.op - b.hit.op);
  return {
    hits: ranked.slice(0, MAX_HITS).map(({ hit }) => hit),
    more: Math.max(0, ranked.length - MAX_HITS),
  };
}

function hitsOf(tape: Tape, item: Node | Fold): Hit[] {
  const hit = (kind: Hit["kind"], title: string, detail: string, op: number | undefined): Hit[] =>
    op === undefined ? [] : [{ kind, title, detail, op, count: 1 }];
  if (isFold(item)) return hit("group", item.path ?? item.title, item.type, item.first);
  if (item.op !== undefined)
    return hit("op", item.path ?? nameOf(tape, item), tape.site(item.op).name, item.op);
  // An optimiser has its own card for each weight, which is not the one to go to.
  const kinds = tape.ancestors(item).map(({ kind }) => kind);
  if (item.kind === "parameter" && kinds.lastIndexOf("optimizer") > kinds.lastIndexOf("module")) return [];
  return hit("leaf", nameOf(tape, item), item.label, opOf(tape, item));
}

/** A card's title leaves out the path of the box around it. */
function nameOf(tape: Tape, { values: [first], title }: Node): string {
  return first === undefined ? title : tape.value(first).name;
}

/** The fold of a group that was found, if the scene has it. */
function foldOf({ scene }: Tape, { title, op }: Hit): Fold | undefined {
  const around = scene.folds.filter(({ first, last }) => first <= op && op <= last);
  return around.find(({ path }) => path === title) ?? around.findLast((fold) => fold.title === title);
}

/** Selects a weight beside the op that uses it, and a module as a folded card, which shows its output. */
export async function goToHit(state: ViewerState, hit: Hit): Promise<void> {
  const groupFold = () => (hit.kind === "group" ? foldOf(state.tape, hit) : undefined);
  if (!groupFold()) await reveal(state, hit.op);
  const fold = groupFold();
  if (fold) return revealFold(state, fold);
  const { tape } = state;
  const inputs = (tape.edgesInto.get(tape.itemOf(hit.op).id) ?? []).map(({ source }) =>
    tape.nodes.get(source),
  );
  const leaf = inputs.find((node) => node && nameOf(tape, node) === hit.title);
  if (hit.kind === "leaf" && leaf) state.select(leaf);
}
