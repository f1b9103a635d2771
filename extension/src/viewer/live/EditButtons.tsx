import { batch } from "@preact/signals";
import type { Fold, Node, Value } from "../model/scene.ts";
import { isFold } from "../model/tape.ts";
import { useViewer, type ViewerState } from "../state.ts";

const MAX_BUTTONS = 3;

/** Each opens the tab in which something that the step just done has made can be edited. */
export function EditButtons() {
  const state = useViewer();
  const isBackward = state.moment.value.step?.phase === "backward";
  return (
    <>
      {editableValues(state).map(({ item, value }) => (
        <button
          key={value.index}
          type="button"
          class="nbt-pill"
          onClick={() => {
            batch(() => {
              state.program.toEdit.value = value.index;
              state.select(item);
              state.tab.value = isBackward ? "Gradient" : "Value";
            });
          }}
        >
          Edit {isBackward && "∇"}
          <code>{value.name}</code>
        </button>
      ))}
    </>
  );
}

/** The results of the step just done or, going backward, the gradients that it has added to. */
function editableValues({ tape, end, program }: ViewerState): { item: Node | Fold; value: Value }[] {
  const isFresh = ({ index, gradients }: Value) =>
    program.report.value?.editable.includes(index) || gradients.at(-1)?.arrivals.at(-1)?.at === end;
  return [...tape.scene.nodes, ...tape.scene.folds]
    .filter((item) => !isFold(item) || item.sealed)
    .flatMap((item) => item.values.slice(0, 1).map((index) => ({ item, value: tape.value(index) })))
    .filter(({ value }) => isFresh(value))
    .slice(0, MAX_BUTTONS);
}
