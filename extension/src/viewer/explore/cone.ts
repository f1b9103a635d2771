import { isFold, type Tape } from "../model/tape.ts";

export type Side = "upstream" | "downstream";

/** The ids of an item, of all that it depends on or that depends on it, and of the folds around those. */
export function coneOf(tape: Tape, id: string, side: Side): Set<string> {
  const [from, to] = side === "upstream" ? (["target", "source"] as const) : (["source", "target"] as const);
  // A weight's card has no edge from the update that made it.
  const updates = tape.scene.nodes.flatMap(({ id, op, values: [shown] }) => {
    const maker = op === undefined && shown !== undefined ? tape.makerOf(tape.value(shown)) : undefined;
    return maker === undefined ? [] : [{ source: tape.itemOf(maker).id, target: id }];
  });
  const edges = Map.groupBy([...tape.scene.edges, ...updates], (edge) => edge[from]);
  const items = [...tape.scene.nodes, ...tape.scene.folds];
  const start = tape.item(id);
  // A parameter has a node in each fold that uses it.
  const value = start && !isFold(start) ? start.values[0] : undefined;
  const reached = new Set(
    items
      .filter(
        (item) =>
          item === start ||
          (!isFold(item) && value !== undefined && item.values[0] === value) ||
          tape.ancestors(item).some((fold) => fold === start),
      )
      .map((item) => item.id),
  );
  for (const one of reached) for (const edge of edges.get(one) ?? []) reached.add(edge[to]);
  const around = items.filter((item) => reached.has(item.id)).flatMap((item) => tape.ancestors(item));
  return new Set([...reached, ...around.map((fold) => fold.id)]);
}
