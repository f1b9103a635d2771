import { useViewer } from "../state.ts";
import { IconButton } from "../toolbar/IconButton.tsx";
import { Colouring } from "./Colouring.tsx";
import type { Side } from "./cone.ts";
import { exploring } from "./exploring.ts";
import { currentCard, foldInside, stepInto, stepOut, stepOver } from "./moves.ts";
import { Search } from "./Search.tsx";

/** The bar is hidden for a tape with fewer ops and fewer folds than this. Its keys still work. */
const [MIN_OPS, MIN_FOLDS] = [16, 2];
const MAX_CRUMBS = 4;

export function ExploreBar() {
  const state = useViewer();
  const { folds, opSites } = state.tape.scene;
  if (opSites.length < MIN_OPS && folds.length < MIN_FOLDS) return null;
  const hasFolds = folds.length > 0;
  const directionOf = (event?: MouseEvent) => (event?.shiftKey ? -1 : 1);
  return (
    <div class="nbt-explore">
      {hasFolds && (
        <div class="nbt-moves">
          <IconButton icon="back-over" name="Back over" hint="Shift ←" act={() => stepOver(state, -1)} />
          <IconButton icon="over" name="Step over" hint="Shift →" act={() => stepOver(state, 1)} />
          <IconButton
            icon="into"
            name="Step into"
            hint="↓"
            act={(e?: MouseEvent) => stepInto(state, directionOf(e))}
          />
          <IconButton
            icon="out"
            name="Step out"
            hint="↑"
            act={(e?: MouseEvent) => stepOut(state, directionOf(e))}
          />
        </div>
      )}
      <Breadcrumbs />
      <ConeButton side="upstream" name="Upstream" title="Highlight all that this card depends on" />
      <ConeButton side="downstream" name="Downstream" title="Highlight all that depends on this card" />
      <Search />
      <Colouring />
    </div>
  );
}

/** The boxes around the current card. Clicking one folds all that is inside it. */
function Breadcrumbs() {
  const state = useViewer();
  const { tape } = state;
  const card = currentCard(state);
  const around = card ? tape.ancestors(card) : [];
  return (
    <nav class="nbt-crumbs" aria-label="Groups around the current card">
      {[undefined, ...around.slice(-MAX_CRUMBS)].map((box, i) => (
        <button
          key={box?.id}
          type="button"
          title={`Fold all inside ${box?.title ?? "the tape"}`}
          onClick={() => foldInside(state, box)}
        >
          {i === 1 && around.length > MAX_CRUMBS ? "…" : (box?.title ?? "tape")}
        </button>
      ))}
      {card && <b aria-current="location">{card.title}</b>}
    </nav>
  );
}

function ConeButton({ side, name, title }: { side: Side; name: string; title: string }) {
  const state = useViewer();
  const { cone } = exploring.use();
  const id = currentCard(state)?.id;
  const isOn = cone.value?.side === side;
  return (
    <button
      type="button"
      class="nbt-toggle"
      title={title}
      aria-pressed={isOn}
      onClick={() => {
        cone.value = id && !isOn ? { id, side } : null;
      }}
    >
      {name}
    </button>
  );
}
