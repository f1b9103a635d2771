import { isFold } from "./model/tape.ts";
import type { ViewerState } from "./state.ts";

const back = (state: ViewerState) => state.goTo(state.position.value - 1);
const forward = (state: ViewerState) => state.goTo(state.position.value + 1);

const KEYS: Record<string, (state: ViewerState) => void> = {
  ArrowLeft: back,
  ArrowRight: forward,
  // These are what a presenter's remote sends.
  PageUp: back,
  PageDown: forward,
  Home: (state) => state.goTo(0),
  End: (state) => state.goTo(state.end),
  " ": (state) => state.togglePlaying(),
  Enter: openCurrentFold,
  Backspace: shutCurrentFold,
};

function openCurrentFold(state: ViewerState): void {
  const id = state.subject.value?.item.id ?? "";
  const owner = state.tape.item(state.drawing.value.owners.get(id) ?? "");
  if (owner && isFold(owner)) void state.toggleFold(owner);
}

function shutCurrentFold(state: ViewerState): void {
  const id = state.subject.value?.item.id ?? "";
  const owner = state.tape.item(state.drawing.value.owners.get(id) ?? "");
  const around = owner && state.tape.ancestors(owner).at(-1);
  if (around) void state.toggleFold(around);
}

export function handleKey(state: ViewerState, event: KeyboardEvent): void {
  // Saving and running cells still work. Any plain key is a notebook's shortcut, and "x" cuts the cell.
  if (event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter")) return;
  if (event.key === "Escape" && !state.selection.value && !state.spotlight.value) return;
  event.stopPropagation();
  if (event.key === "Escape") {
    state.select(undefined);
    state.spotlight.value = null;
  }
  const target = event.target as Element;
  if (target.matches("input:not(.nbt-scrubber), select")) return;
  if (target.matches("button") && (event.key === " " || event.key === "Enter")) return;
  const action = KEYS[event.key];
  if (action) {
    event.preventDefault();
    action(state);
  }
}
