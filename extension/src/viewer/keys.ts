import { exploring } from "./explore/exploring.ts";
import { currentCard, type Direction, stepInto, stepOut, stepOver, toggle } from "./explore/moves.ts";
import { isFold } from "./model/tape.ts";
import type { ViewerState } from "./state.ts";

const back = (state: ViewerState) => state.stepBy(-1);
const forward = (state: ViewerState) => state.stepBy(1);
const directionOf = ({ shiftKey }: KeyboardEvent): Direction => (shiftKey ? -1 : 1);

const KEYS: Record<string, (state: ViewerState, event: KeyboardEvent) => void> = {
  ArrowLeft: (state, { shiftKey }) => (shiftKey ? stepOver(state, -1) : back(state)),
  ArrowRight: (state, { shiftKey }) => (shiftKey ? stepOver(state, 1) : forward(state)),
  ArrowDown: (state, event) => stepInto(state, directionOf(event)),
  ArrowUp: (state, event) => stepOut(state, directionOf(event)),
  // These are what a presenter's remote sends.
  PageUp: back,
  PageDown: forward,
  Home: (state) => state.goTo(0),
  End: (state) => state.goToEnd(),
  " ": (state) => state.togglePlaying(),
  Enter: openCurrentFold,
  Backspace: shutCurrentFold,
  "/": (_, event) =>
    (event.currentTarget as Element).querySelector<HTMLElement>(".nbt-search input")?.focus(),
};

function openCurrentFold(state: ViewerState): void {
  const card = currentCard(state);
  if (card && isFold(card)) void toggle(state, card);
}

function shutCurrentFold(state: ViewerState): void {
  const card = currentCard(state);
  const around = card && state.tape.ancestors(card).at(-1);
  if (around) void state.toggleFold(around);
}

export function handleKey(state: ViewerState, event: KeyboardEvent): void {
  // Let the shortcuts that save and run cells through. Stop plain keys: in a notebook, "x" cuts the cell.
  if (event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter")) return;
  const { highlighted, clearHighlight } = exploring.of(state);
  if (event.key === "Escape" && !state.selection.value && !highlighted.value) return;
  event.stopPropagation();
  if (event.key === "Escape") {
    state.select(undefined);
    clearHighlight();
  }
  const target = event.target as Element;
  if (target.matches("input:not(.nbt-scrubber), select")) return;
  if (target.matches("button") && (event.key === " " || event.key === "Enter")) return;
  // Up and down scroll the panes, and move along their lists.
  if (target.closest(".nbt-panes") && (event.key === "ArrowUp" || event.key === "ArrowDown")) return;
  const action = KEYS[event.key];
  if (action) {
    event.preventDefault();
    action(state, event);
  }
}
