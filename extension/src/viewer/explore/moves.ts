/** Moving by groups rather than by ops. Addresses of folds are as in nbtensor/view/folds/outline.py. */

import type { Fold, Node } from "../model/scene.ts";
import { isFold } from "../model/tape.ts";
import type { Step } from "../model/timeline.ts";
import type { ViewerState } from "../state.ts";

export type Direction = 1 | -1;

/** The card that is selected, or else the current step's. A selected box stands for itself. */
export function currentCard(state: ViewerState): Node | Fold | undefined {
  const item = state.subject.value?.item;
  return item && cardOf(state, item);
}

function cardOf({ tape, drawing }: ViewerState, item: Node | Fold): Node | Fold {
  return tape.item(drawing.value.owners.get(item.id) ?? "") ?? item;
}

function holds(fold: Fold, op: number | undefined): boolean {
  return op !== undefined && fold.first <= op && op <= fold.last;
}

/** Opens or shuts a fold. A range of turns opens into the turn that has `op`, or else into its first. */
export function toggle(state: ViewerState, fold: Fold, op = state.moment.value.step?.op): Promise<void> {
  const repeat = state.tape.folds.get(fold.parent ?? "");
  if (!repeat || !fold.turn || fold.kind !== "range") return state.toggleFold(fold);
  return openOnlyTurn(state, repeat, `fold${holds(fold, op) ? op : fold.first}-${levelOf(state, fold)}`);
}

export function openTurn(state: ViewerState, repeat: Fold, turn: number): Promise<void> {
  const inScene = state.tape.scene.folds.find(
    (fold) => fold.parent === repeat.id && fold.turn === turn && fold.kind !== "range",
  );
  return openOnlyTurn(state, repeat, inScene?.id ?? `${repeat.id}#${turn}`);
}

function openOnlyTurn(state: ViewerState, repeat: Fold, address: string): Promise<void> {
  const { tape, drawing } = state;
  const kept = [...drawing.value.open].filter((id) => !isInside(state, id, repeat));
  const around = [...tape.ancestors(repeat), repeat].map(({ id }) => id);
  return state.refold(new Set([...kept, ...around, address]), repeat.id);
}

function levelOf({ tape }: ViewerState, fold: Fold): number {
  return tape.ancestors(fold).length + 1;
}

/** Opens every fold around an op, and selects it. */
export async function reveal(state: ViewerState, op: number): Promise<void> {
  const { tape } = state;
  const item = tape.itemOf(op);
  const around = isFold(item) ? [`op${op}`] : tape.ancestors(item).map(({ id }) => id);
  if (around.some((id) => !state.drawing.value.open.has(id)))
    await state.refold(new Set([...withoutOtherTurns(state, op), ...around]));
  state.selectOp(op);
}

/** Shows a fold as a card, once its ops have run, and selects it. */
export async function revealFold(state: ViewerState, fold: Fold): Promise<void> {
  const kept = withoutOtherTurns(state, fold.first).filter(
    (id) => id !== fold.id && !isInside(state, id, fold),
  );
  await state.refold(new Set([...kept, ...state.tape.ancestors(fold).map(({ id }) => id)]), fold.id);
  state.goTo(Math.max(state.position.value, state.tape.forwardAt[fold.last] ?? 0));
  state.select(fold);
}

/** The open folds, but for the other turns of the repeats that an op is in. */
function withoutOtherTurns({ tape, drawing }: ViewerState, op: number): string[] {
  return [...drawing.value.open].filter((id) => {
    const fold = tape.folds.get(id);
    const repeat = fold?.turn ? tape.folds.get(fold.parent ?? "") : undefined;
    return !(fold && repeat && holds(repeat, op) && !holds(fold, op));
  });
}

/** Folds all that is inside a box, or all of the tape. */
export function foldInside(state: ViewerState, box: Fold | undefined): Promise<void> {
  const kept = [...state.drawing.value.open].filter((id) => box && !isInside(state, id, box));
  return state.refold(new Set(kept), box?.id);
}

function isInside({ tape }: ViewerState, id: string, box: Fold): boolean {
  const fold = tape.folds.get(id);
  return fold !== undefined && tape.ancestors(fold).includes(box);
}

/** The furthest position from `position` on whose steps are all in one sweep and pass the test. */
function runEnd(
  steps: Step[],
  position: number,
  direction: Direction,
  test: (op: number) => boolean,
): number {
  const sweep = steps[position - 1]?.sweep;
  for (let end = position; ; end += direction) {
    const next = steps[end - 1 + direction];
    if (!next || next.sweep !== sweep || !test(next.op)) return end;
  }
}

/** Takes a folded group as one step. Like a step back, going back ends just before the card it undoes. */
export function stepOver(state: ViewerState, direction: Direction): void {
  const { tape } = state;
  const first = state.position.value + (direction > 0 ? 1 : 0);
  const step = tape.steps[first - 1];
  const card = step && cardOf(state, tape.itemOf(step.op));
  const end = runEnd(tape.steps, first, direction, (op) => !!card && isFold(card) && holds(card, op));
  state.stepBy(end - (direction > 0 ? 0 : 1) - state.position.value);
}

/** Takes one step, and opens the group that it lands in. */
export async function stepInto(state: ViewerState, direction: Direction): Promise<void> {
  state.stepBy(direction);
  const card = currentCard(state);
  if (card && isFold(card)) await toggle(state, card);
}

/** Finishes the group around the current step, or goes back to before it, and folds it. */
export async function stepOut(state: ViewerState, direction: Direction): Promise<void> {
  const { position, step } = state.moment.value;
  const around = step && state.tape.ancestors(cardOf(state, state.tape.itemOf(step.op))).at(-1);
  if (!around) return;
  const end = runEnd(state.tape.steps, position, direction, (op) => holds(around, op));
  state.goTo(direction > 0 ? end : end - 1);
  await state.toggleFold(around);
}
