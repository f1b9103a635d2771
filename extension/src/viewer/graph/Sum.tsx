import { formatSum, nonfiniteLabel, previewText } from "../model/format.ts";
import { gradientAt } from "../model/moment.ts";
import type { ViewerState } from "../state.ts";
import type { Label } from "./placeLabels.ts";
import { type Rect, type Route, rise } from "./routes.ts";
import { textWidth } from "./text.ts";

const MAX_TERMS = 3;

/** How a card's contributions add up, at a step that gives it a second or a later one. */
export function sumAt(
  { tape, drawing, moment, precision }: ViewerState,
  route: Route,
): (Label & { text: string }) | undefined {
  const card = drawing.value.cards.get(route.source);
  const soFar = card?.item.values
    .map((index) => gradientAt(tape.value(index), moment.value))
    .find((found) => found && found.arrived.length > 1 && found.arrived.at(-1)?.at === moment.value.position);
  const [before, newest] = soFar?.arrived.slice(-2) ?? [];
  if (!card || !soFar || !before || !newest) return undefined;

  const { arrived, gradient } = soFar;
  const digits = (index: number) => previewText(tape.preview(index), precision);
  const terms =
    arrived.length > MAX_TERMS ? [before.sum, newest.glance] : arrived.map(({ glance }) => glance);
  const count = (arrivals: typeof arrived) => arrivals.reduce((sum, arrival) => sum + arrival.count, 0);
  const outOf = arrived.length < gradient.arrivals.length ? ` of ${count(gradient.arrivals)}` : " so far";
  const text =
    digits(newest.sum) && !("missing" in tape.preview(newest.sum))
      ? `${formatSum(terms.map((term) => digits(term) ?? "…"))} = ${digits(newest.sum)}`
      : `sum of ${count(arrived)}${soFar.complete ? "" : outOf}`;
  const width = textWidth(text, "pill") + 14;
  // At the graph's left edge, a centred sum would be cut off.
  const x = Math.max(card.x + card.width / 2, width / 2 - 16);
  // It keeps to the side that the contribution does not come from, and clear of a NaN's badge.
  const y =
    rise(route) < -16 && !nonfiniteLabel(tape.preview(newest.sum)) ? card.y - 12 : card.y + card.height + 12;
  return { text, width, height: 19, middle: { x, y }, offset: { x: 0, y: 0 } };
}

export function Sum({ text, x, y, width, height }: Rect & { text: string }) {
  return (
    <g class="nbt-sum" transform={`translate(${x + width / 2} ${y + height / 2})`}>
      <rect x={-width / 2} y={-height / 2} width={width} height={height} rx={height / 2} />
      <text y={4}>{text}</text>
    </g>
  );
}
