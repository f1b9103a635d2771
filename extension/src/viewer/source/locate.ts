/** From a place in the code to an op, and from a node to its code. */

import type { Fold, Node, Place, Site, Span } from "../model/scene.ts";
import { isFold, type Tape } from "../model/tape.ts";

function compare(a: Place, b: Place): number {
  return a[0] - b[0] || a[1] - b[1];
}

/**
 * The op of the innermost expression at a place or, beside every expression, the last op of that line.
 * Where the code ran many times, it is the newest run that the timeline has reached.
 */
export function opAt(tape: Tape, file: string, place: Place, position: number): number | undefined {
  const isInFile = (span: Span) => tape.scene.excerpts[span.excerpt]?.file === file;
  const spans = tape.scene.sites.flatMap(({ span }) =>
    span && isInFile(span) && span.start[0] <= place[0] && place[0] <= span.end[0] ? [span] : [],
  );
  const innermost = spans
    .filter(({ start, end }) => compare(start, place) <= 0 && compare(place, end) < 0)
    .sort((a, b) => compare(b.start, a.start) || compare(a.end, b.end))[0];
  const wanted = innermost ?? spans.at(-1);
  if (!wanted) return undefined;
  const same = (span: Span | null) =>
    span && isInFile(span) && !compare(span.start, wanted.start) && !compare(span.end, wanted.end);
  const ops = tape.scene.opSites.flatMap((_, op) => (same(tape.site(op).span) ? [op] : []));
  return ops.findLast((op) => (tape.forwardAt[op] ?? 0) <= position) ?? ops[0];
}

export interface Frame {
  function: string;
  span: Span;
}

/** The calls from the user's own code down to an op's line. An op in the user's code has just that line. */
export function framesOf(tape: Tape, op: number): Frame[] {
  const frames: Frame[] = [];
  let call: Omit<Site, "name" | "expression"> | undefined = tape.site(op);
  // A caller comes before its callee. In a damaged file it may not, which must not hang the viewer.
  for (let index = Number.POSITIVE_INFINITY; call; ) {
    if (call.span) frames.unshift({ function: call.function ?? "", span: call.span });
    if (call.caller === undefined || !(call.caller < index)) break;
    index = call.caller;
    call = tape.scene.calls?.[index];
  }
  return frames;
}

/** Which of an op's frames is in an item's own code. A fold's is the first that its ops do not share. */
export function ownLevel(tape: Tape, item: Node | Fold, frames: Frame[]): number {
  const others = isFold(item) ? framesOf(tape, item.first) : frames;
  const level = frames.findIndex(
    ({ span }, i) =>
      `${span.excerpt} ${span.start}` !== `${others[i]?.span.excerpt} ${others[i]?.span.start}`,
  );
  return level < 0 ? frames.length - 1 : level;
}

/** The input of an op that goes by `name`. */
export function inputNamed(tape: Tape, op: number, name: string): Node | undefined {
  const edges = tape.edgesInto.get(tape.itemOf(op).id) ?? [];
  return edges.map(({ source }) => tape.nodes.get(source)).find((node) => node?.title === name);
}

/** The op whose code stands for an item: the one that made a fold's value, or the first to use a leaf. */
export function opOf(tape: Tape, item: Node | Fold): number | undefined {
  if (isFold(item)) {
    const maker = item.values[0] === undefined ? undefined : tape.makerOf(tape.value(item.values[0]));
    return maker !== undefined && maker >= item.first ? maker : item.last;
  }
  const use = item.op === undefined && tape.scene.edges.find(({ source }) => source === item.id);
  return use ? tape.steps[use.at - 1]?.op : item.op;
}
