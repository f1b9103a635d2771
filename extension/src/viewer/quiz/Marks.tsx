import type { PlacedCard } from "../graph/layout.ts";
import { textWidth } from "../graph/text.ts";
import { isLeaf } from "../model/picture.ts";
import { useViewer, type ViewerState } from "../state.ts";
import { practice } from "./practice.ts";
import { answerText, type Question } from "./question.ts";

/** The value's own card or, if its group has since been folded, the group's. */
function cardOf({ drawing }: ViewerState, { value, uses }: Question): PlacedCard | undefined {
  const { tape, cards, owners } = drawing.value;
  const own = [...tape.scene.nodes, ...tape.scene.folds].find(({ values }) => values.includes(value));
  const item = own ?? (uses[0] && tape.itemOf(uses[0].op));
  return cards.get(owners.get(item?.id ?? "") ?? "");
}

/** Rings the card that is asked about. Labels those already answered, until the timeline shows their step. */
export function Marks() {
  const state = useViewer();
  const { questions, index, outcomes } = practice.use();
  const asked = questions[index.value];
  if (!asked) return null;
  const waiting = questions.slice(0, outcomes.value.length).filter(({ at }) => at > state.furthest);
  const marked = new Map([...waiting, asked].map((question) => [cardOf(state, question), question]));
  return (
    <g class="nbt-quiz-marks">
      {[...marked].map(([card, question]) => {
        if (!card || card.at > state.position.value) return null;
        const { x, y, width, height } = card;
        const isKnown = waiting.includes(question);
        const index = question.element ? `[${question.element.join(", ")}]` : "";
        const text = `∇${index} ${isKnown ? answerText(question, state.precision) : "?"}`;
        const size = textWidth(text, "pill") + 14;
        const radius = isLeaf(card) ? 19 : 12;
        return (
          <g key={card.id} data-marks={card.item.id} data-asked={question === asked}>
            {question === asked && (
              <rect class="nbt-ring" x={x - 4} y={y - 4} width={width + 8} height={height + 8} rx={radius} />
            )}
            {question.at > state.furthest && (
              <g transform={`translate(${x + width / 2} ${y + height + 4})`}>
                <rect x={-size / 2} y={-9.5} width={size} height={19} rx={9.5} />
                <text y={4}>{text}</text>
              </g>
            )}
          </g>
        );
      })}
    </g>
  );
}
