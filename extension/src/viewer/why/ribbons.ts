/** Lays flows on the graph as it is folded now. */

import type { Drawing } from "../graph/layout.ts";
import type { Route } from "../graph/routes.ts";
import { toReal } from "../model/format.ts";
import { isFold, type Tape } from "../model/tape.ts";
import type { EdgeFlow } from "./answer.ts";

export interface Ribbon {
  route: Route;
  /** Null if any part of it was not measured. */
  flow: number | null;
}

/** The flows between two cards add up. Those inside a shut fold are not drawn. */
export function ribbonsOf({ tape, owners, cards, routes }: Drawing, flows: EdgeFlow[]): Ribbon[] {
  const sums = new Map<string, number | null>();
  for (const flow of flows) {
    const key = endsOf(tape, flow)?.map((id) => owners.get(id));
    if (!key) continue;
    const [before, number] = [sums.get(`${key}`), flow[3]];
    sums.set(`${key}`, before === null || number === null ? null : (before ?? 0) + toReal(number));
  }
  const between = Map.groupBy(routes, ({ source, target }) => `${cards.get(source)?.item.id},${target}`);
  return [...sums].flatMap(([key, flow]) => {
    const parallel = between.get(key) ?? [];
    const fractions = fractionsOf(tape, parallel);
    const carrier = parallel.find(({ carries }) => carries) ?? parallel[0];
    if (!fractions || flow === null) return carrier ? [{ route: carrier, flow }] : [];
    return parallel.map((route, i) => ({ route, flow: flow * (fractions[i] ?? 0) }));
  });
}

/** The ids of the nodes or sealed folds at its ends. A weight may have a node of its own beside its user. */
export function endsOf(tape: Tape, [value, maker, user]: EdgeFlow): [string, string] | undefined {
  if (user >= tape.scene.opSites.length) return undefined;
  const target = tape.itemOf(user).id;
  const leaf = tape.edgesInto
    .get(target)
    ?.map(({ source }) => tape.item(source))
    .find((item) => item && !isFold(item) && item.op === undefined && item.values.includes(value));
  const source = leaf ?? (maker === null ? undefined : tape.itemOf(maker));
  return source && [source.id, target];
}

/** Two uses of a scalar by one op, as in `x * x`, share its flow as they share its gradient. */
function fractionsOf(tape: Tape, parallel: Route[]): number[] | undefined {
  const sent = parallel.map(({ flows }) => {
    const index = flows.length === 1 ? flows[0]?.glance : undefined;
    const preview = index === undefined ? undefined : tape.preview(index);
    const only = preview && "numbers" in preview && preview.numbers.length === 1 && preview.numbers[0];
    return typeof only === "number" ? only : Number.NaN;
  });
  const sum = sent.reduce((total, number) => total + number, 0);
  return parallel.length > 1 && sum ? sent.map((number) => number / sum) : undefined;
}
