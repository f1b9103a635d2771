import { useLayoutEffect, useMemo } from "preact/hooks";
import { type Route, svgPaths } from "../graph/routes.ts";
import { formatNumber } from "../model/format.ts";
import { useViewer } from "../state.ts";
import { type Answer, encoded, signOf } from "./answer.ts";
import { inquiries, queryOf, TAB } from "./inquiry.ts";
import { type Ribbon, ribbonsOf } from "./ribbons.ts";

const [WIDEST, THINNEST] = [16, 1.2];

/** Over the graph: the answer's flows while the tab is open, and a way to ask about the selected card. */
export function Flows() {
  const state = useViewer();
  const answer = state.tab.value === TAB ? inquiries.of(state).outcome.value.answer : undefined;
  return (
    <>
      {answer && <Ribbons answer={answer} />}
      {state.selection.value && <AskOnCard />}
    </>
  );
}

function Ribbons({ answer }: { answer: Answer }) {
  const state = useViewer();
  const drawing = state.drawing.value;
  const part = inquiries.use().part.value;
  const { flows } = part ?? answer;
  const whole = useMemo(() => ribbonsOf(drawing, answer.flows), [drawing, answer]);
  const ribbons = useMemo(() => (part ? ribbonsOf(drawing, flows) : whole), [whole, part]);
  // One scale for the whole and its parts, so that a part looks as large as it is.
  const largest = [...whole, ...ribbons].reduce(
    (most, { flow }) => (Number.isFinite(flow) ? Math.max(most, Math.abs(flow ?? 0)) : most),
    0,
  );

  useLayoutEffect(() => {
    const ops = new Set(flows.flatMap(([, maker, user]) => (maker === null ? [user] : [maker, user])));
    const { highlightedOps } = state;
    highlightedOps.value = ops.size ? ops : null;
    return () => {
      if (highlightedOps.value === ops) highlightedOps.value = null;
    };
  }, [flows]);

  const position = state.position.value;
  return (
    <g class="nbt-flows">
      {ribbons
        .filter(({ route }) => route.at <= position)
        .map((ribbon) => (
          <RibbonView key={ribbon.route.key} {...ribbon} largest={largest} />
        ))}
    </g>
  );
}

function RibbonView({ route, flow, largest }: Ribbon & { largest: number }) {
  const { precision } = useViewer();
  const number = flow === null ? null : encoded(flow);
  const size = flow === null ? 0 : Number.isFinite(flow) ? Math.abs(flow) / (largest || 1) : 0.5;
  const line = useMemo(() => fromCardToCard(route), [route]);
  return (
    <path
      d={line}
      data-sign={flow === 0 ? "zero" : signOf(number)}
      data-flow={number ?? undefined}
      stroke-width={Math.max(WIDEST * size, THINNEST)}
    >
      <title>
        {number === null ? "This flow was not measured" : `Flow ${formatNumber(number, precision)}`}
      </title>
    </path>
  );
}

/** An edge's line stops short of its arrowhead. A ribbon has none, so it goes on to the card. */
function fromCardToCard(route: Route): string {
  const end = route.points[0];
  return `${svgPaths(route, true).line}L${end?.x},${end?.y}`;
}

function AskOnCard() {
  const state = useViewer();
  const inquiry = inquiries.use();
  const { cards, owners } = state.drawing.value;
  const card = cards.get(owners.get(state.selection.value?.id ?? "") ?? "");
  const query = card && card.at <= state.position.value && queryOf(state, card.item);
  if (!card || !query) return null;
  return (
    // biome-ignore lint/a11y/noStaticElementInteractions: the inspector's buttons do the same by keyboard
    <g
      class="nbt-inquire-card"
      transform={`translate(${card.x + card.width / 2 - 22},${card.y - 13})`}
      onClick={(event) => {
        event.stopPropagation();
        inquiry.ask(query);
      }}
    >
      <rect width="44" height="18" rx="9" />
      <text x="22" y="13">
        Why?
      </text>
    </g>
  );
}
