/** Opens folds with no kernel. Addresses are as in nbtensor/view/folds/outline.py. */

import type { Fold, Scene } from "../../viewer/model/scene.ts";

/** Of the scenes that can open the last address, which the user just clicked, the one that opens most. */
export function sceneWith(scenes: Scene[], addresses: string[]): Scene | undefined {
  let best: Scene | undefined;
  for (const scene of scenes) {
    const found = addresses.map((address) => foldsAt(scene, address));
    if (found.length && !found.at(-1)) continue;
    const open = [...new Set(found.flatMap((folds) => folds?.map(({ id }) => id) ?? []))];
    if (!best || open.length > best.open.length) best = { ...scene, open };
  }
  return best;
}

/** The folds that an address opens. Undefined if the scene does not hold their insides. */
function foldsAt({ folds }: Scene, address: string): Fold[] | undefined {
  const [, op, level, turn] = address.match(/^(?:op|fold)(\d+)(?:-(\d+))?(?:#(\d+))?$/) ?? [];
  const around = folds.filter(({ first, last }) => first <= Number(op) && Number(op) <= last);
  const atLevel = around[Number(level) - 1];
  const isTurn = (fold: Fold) => fold.parent === atLevel?.id && fold.turn === Number(turn);
  const found = level ? [turn ? folds.find(isTurn) : atLevel] : around;
  return found.every((fold): fold is Fold => fold?.sealed === false) ? found : undefined;
}
