import { currentCard } from "../explore/moves.ts";
import { focusViewer } from "../focus.ts";
import { useViewer } from "../state.ts";
import { bandsOf } from "./bands.ts";
import type { View } from "./camera.ts";
import type { PlacedCard } from "./layout.ts";
import type { Rect } from "./routes.ts";
import { textWidth } from "./text.ts";

/** Below this scale, the graph's own titles are under 7px. */
const MIN_LEGIBLE_SCALE = 0.5;
const ROW = 20;
/** This many rows of labels are shown even if they have to cover the top of the graph. */
const MIN_ROWS = 2;
/** What the overview bar and the zoom buttons take. */
const FOOTER_HEIGHT = 26;
const MAX_LABEL_WIDTH = 240;

/** Names a graph's boxes and its current card when it is too small to read. Clicking a name zooms in. */
export function ZoomedOutLabels({ zoomTo }: { zoomTo: (rect: Rect) => void }) {
  const state = useViewer();
  const view = state.visible.value;
  if (!view || view.scale >= MIN_LEGIBLE_SCALE) return null;
  const { tape, boxes, cards } = state.drawing.value;
  const { position, step } = state.moment.value;
  const current = currentCard(state);
  const around = new Set(current && tape.ancestors(current).map(({ id }) => id));
  const spans = boxes
    .filter(({ at }) => at <= position)
    .map((box) => ({ ...box, depth: tape.ancestors(box.fold).length }));
  const above = -view.y * view.scale - 4;
  const bands = bandsOf(spans, view, Math.max(MIN_ROWS, Math.floor(above / ROW)));
  const top = Math.max(2, above - ((bands.at(-1)?.row ?? 0) + 1) * ROW);
  const card = cards.get(current?.id ?? "");
  const goTo = (rect: Rect) => (event: MouseEvent) => {
    // Zooming removes this button. Move the focus first, or key presses would go to the notebook.
    focusViewer(event.target as Element);
    zoomTo(rect);
  };
  return (
    <div class="nbt-landmarks" data-phase={state.selection.value ? undefined : step?.phase}>
      {bands.map(({ span, row, left, width }) => (
        <button
          key={span.fold.id}
          type="button"
          title={`Zoom to ${span.fold.title}`}
          data-around={around.has(span.fold.id)}
          style={inPixels({ left, width, top: top + row * ROW })}
          onClick={goTo(span)}
        >
          {span.fold.title}
        </button>
      ))}
      {card && <CardLabel card={card} view={view} onClick={goTo(card)} />}
    </div>
  );
}

function inPixels(lengths: Record<string, number>): Record<string, string> {
  return Object.fromEntries(Object.entries(lengths).map(([name, length]) => [name, `${length}px`]));
}

interface CardLabelProps {
  card: PlacedCard;
  view: View;
  onClick: (event: MouseEvent) => void;
}

/** A card's name under the graph, with a line up to the card. */
function CardLabel({ card, view, onClick }: CardLabelProps) {
  const { title } = card.item;
  const { height } = useViewer().drawing.value;
  const x = (card.x + card.width / 2 - view.x) * view.scale;
  const y = (card.y + card.height - view.y) * view.scale;
  const room = view.width * view.scale;
  if (x < 0 || x > room) return null;
  const top = Math.min((height - view.y) * view.scale + 10, view.height * view.scale - FOOTER_HEIGHT - ROW);
  const width = Math.min(textWidth(title, "title") + 12, MAX_LABEL_WIDTH);
  const left = Math.max(0, Math.min(x - width / 2, room - width));
  return (
    <>
      <i style={inPixels({ left: x, top: y, height: Math.max(0, top - y) })} />
      <button
        type="button"
        title={`Zoom to ${title}`}
        aria-current="location"
        style={inPixels({ left, top, width })}
        onClick={onClick}
      >
        {title}
      </button>
    </>
  );
}
