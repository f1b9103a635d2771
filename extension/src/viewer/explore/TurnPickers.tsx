import { useLayoutEffect, useRef } from "preact/hooks";
import { Heading, PICKER_WIDTH } from "../graph/Box.tsx";
import type { PlacedBox } from "../graph/layout.ts";
import { useViewer } from "../state.ts";
import { openTurn } from "./moves.ts";

/** A number field in the corner of each open repeat. */
export function TurnPickers() {
  const state = useViewer();
  const position = state.position.value;
  const repeats = state.drawing.value.boxes.filter(({ fold, at }) => fold.count && at <= position);
  return (
    <>
      {repeats.map((box) => (
        <Heading key={box.fold.id} box={box}>
          <TurnPicker box={box} />
        </Heading>
      ))}
    </>
  );
}

function TurnPicker({ box: { fold, x, y, heading } }: { box: PlacedBox }) {
  const state = useViewer();
  const count = fold.count ?? 1;
  const turns = state.drawing.value.boxes.filter((box) => box.fold.parent === fold.id);
  const open = turns.length === 1 ? turns[0]?.fold.turn : undefined;
  const field = useRef<HTMLInputElement>(null);
  // Set the value here, not as a prop. Otherwise each step of a playing tape would undo what is being typed.
  useLayoutEffect(() => {
    if (field.current) field.current.value = `${open ?? ""}`;
  }, [open]);
  const pick = ({ valueAsNumber }: HTMLInputElement) => {
    const turn = Math.max(1, Math.min(Math.round(valueAsNumber), count));
    if (!Number.isNaN(turn)) void openTurn(state, fold, turn);
  };
  // Keep mouse events from the graph, which would pan and select.
  const stopPropagation = (event: Event) => event.stopPropagation();
  return (
    <foreignObject x={x + heading} y={y + 5} width={PICKER_WIDTH} height={24}>
      <input
        class="nbt-picker"
        type="number"
        aria-label={`Which repeat of ${fold.title}`}
        title={`Open one repeat, from 1 to ${count}`}
        placeholder={`1–${count}`}
        min={1}
        max={count}
        ref={field}
        onChange={(event) => pick(event.currentTarget)}
        onMouseDown={stopPropagation}
        onClick={stopPropagation}
        onDblClick={stopPropagation}
      />
    </foreignObject>
  );
}
