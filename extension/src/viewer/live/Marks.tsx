/** Breakpoints and edits, drawn on the cards. */

import { useMemo } from "preact/hooks";
import type { Drawing, PlacedCard } from "../graph/layout.ts";
import { textWidth } from "../graph/text.ts";
import type { Fold, Node } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { targetOf } from "./Program.ts";

interface Mark {
  card: PlacedCard;
  text: string;
  at: number;
}

export function Marks() {
  const { drawing, position, program } = useViewer();
  const waiting = program.isLive ? program.report.value?.waiting : undefined;
  const marks = useMemo(() => marksOf(drawing.value, waiting ?? []), [drawing.value, waiting]);
  const reached = ({ at }: { at: number }) => at <= position.value;
  return (
    <>
      {[...Map.groupBy(marks.filter(reached), ({ card }) => card)].map(([card, own]) => (
        <Badge key={card.id} card={card} text={[...new Set(own.map(({ text }) => text))].join(" · ")} />
      ))}
      {program.isLive && (
        <>
          {[...drawing.value.cards.values()].filter(reached).map(({ id, item, x, y }) => (
            <Dot key={id} item={item} x={x} y={y} />
          ))}
          {drawing.value.boxes.filter(reached).map(({ fold, x, y }) => (
            <Dot key={fold.id} item={fold} x={x} y={y} />
          ))}
        </>
      )}
    </>
  );
}

/** An edit inside a shut fold is marked on the fold. */
function marksOf({ tape, cards, owners }: Drawing, waiting: number[]): Mark[] {
  const mark = (value: number, op: number | null, text: string, at: number): Mark[] => {
    const node = tape.scene.nodes.find(({ values }) => values.includes(value));
    const item = node ?? (op === null ? undefined : tape.itemOf(op));
    const card = cards.get(owners.get(item?.id ?? "") ?? "");
    return card ? [{ card, text, at: Math.max(at, card.at) }] : [];
  };
  const edits = tape.scene.edits ?? [];
  const made = edits.flatMap(({ value, op, pass }) => {
    if (pass === null) return mark(value, op, "edited", tape.forwardAt[op ?? -1] ?? 0);
    const gradient = tape.scene.values[value]?.gradients.find((gradient) => gradient.pass === pass);
    const at = gradient?.last ?? tape.steps.findIndex((step) => step.pass === pass && step.op === op) + 1;
    return mark(value, op, "∇ edited", at);
  });
  const shows = (value: number) =>
    edits.some((edit) => edit.value === value && edit.pass === tape.scene.passes - 1);
  const due = waiting.flatMap((value) => (shows(value) ? [] : mark(value, null, "∇ to be edited", 0)));
  return [...made, ...due];
}

function Badge({ card, text }: { card: PlacedCard; text: string }) {
  const width = textWidth(text, "small") + 16;
  return (
    <g class="nbt-edited" transform={`translate(${card.x + 12} ${card.y - 12})`}>
      <rect width={width} height={16} rx={8} />
      <text x={width / 2} y={12}>
        {text}
      </text>
    </g>
  );
}

function Dot({ item, x, y }: { item: Node | Fold; x: number; y: number }) {
  const { program } = useViewer();
  const target = targetOf(item);
  if (!target) return null;
  const present = program.breakpointsAt(item);
  const toggle = (event: MouseEvent) => {
    event.stopPropagation();
    program.toggle(present, target);
  };
  return (
    // biome-ignore lint/a11y/noStaticElementInteractions: the bar has a button that does the same
    <g
      class="nbt-dot"
      data-set={present.length > 0}
      transform={`translate(${x + 1} ${y + 1})`}
      onClick={toggle}
    >
      <title>
        {present.length ? "Remove the breakpoint at" : "Break at"} {item.title}
      </title>
      <circle r={12} />
      <circle r={5} />
    </g>
  );
}
