import { isFold, type Tape } from "./tape.ts";

/** The ids of these ops' nodes, of the leaves that they use, and of the folds that hold any of those. */
export function highlightedBy(tape: Tape, ops: ReadonlySet<number>): Set<string> {
  const items = new Set([...ops].filter((op) => op < tape.scene.opSites.length).map((op) => tape.itemOf(op)));
  const sources = [...items]
    .flatMap(({ id }) => tape.edgesInto.get(id) ?? [])
    .map(({ source }) => tape.item(source));
  const leaves = sources.flatMap((item) => (item && !isFold(item) && item.kind !== "op" ? [item] : []));
  return new Set(
    [...items, ...leaves].flatMap((item) => [item, ...tape.ancestors(item)]).map(({ id }) => id),
  );
}
