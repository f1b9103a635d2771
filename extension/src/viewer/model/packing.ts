/** Reads back what nbtensor/view/timeline.py wrote. */

import type { Packed, Run, Scene } from "./scene.ts";

export function unpack(scene: Scene): Scene {
  const { packed, ...plain } = scene;
  if (!packed) return scene;
  const latest = new Map<string, [pass: number, first: number]>();
  const runs = expand(packed.runs).map(([phase, morePasses, moreOps, count, stride]): Run => {
    const [oldPass, oldFirst] = latest.get(phase) ?? [0, 0];
    const [pass, first] = [oldPass + (morePasses ?? 0), oldFirst + moreOps];
    latest.set(phase, [pass, first]);
    return [phase, morePasses === null ? null : pass, first, count, stride];
  });
  return { ...plain, runs, opSites: expand(packed.opSites) };
}

function expand<Item>(copies: Packed<Item>): Item[] {
  const items: Item[] = [];
  for (const [back, count, next] of copies) {
    for (let i = 0; i < count; i++) items.push(items[items.length - back] as Item);
    items.push(next);
  }
  return items;
}
