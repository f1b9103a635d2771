import { focusViewer } from "../focus.ts";
import { previewText } from "../model/format.ts";
import { useViewer } from "../state.ts";
import { experiments } from "./experiment.ts";
import { TAB } from "./WhatIfTab.tsx";

const MAX_NAMED = 3;

/**
 * Says whether the graph has the recorded numbers or changed ones. It shows as soon as the tab is open.
 * Appearing at the first change would move the controls under the pointer.
 */
export function ChangeNotice() {
  const { tape, precision, tab } = useViewer();
  const experiment = experiments.use();
  const [changed, refusal] = [experiment.changed.value, experiment.refusal.value];
  const newPass = experiment.newPass.value;
  const isCopy = changed.length > 0 || newPass !== "";
  if (!isCopy && !refusal && !(tab.value === TAB && experiment.leaves.value.length)) return null;

  const named = changed
    .flatMap((index) => tape.scene.values[index] ?? [])
    .slice(0, MAX_NAMED)
    .map((value) => {
      const number = previewText(tape.preview(value.data), precision);
      return number ? `${value.name} = ${number}` : value.name;
    });
  const more = changed.length - named.length;
  const list = [...named, ...(more ? [named.length ? `${more} more` : `${more} tensors`] : [])].join(", ");
  return (
    <div class="nbt-whatif" data-changed={isCopy}>
      <p>
        {newPass ? (
          <>
            <b>New backward pass</b>
            <span>
              On a copy, from {newPass}
              {list && `, with what-if numbers: ${list}`}
            </span>
          </>
        ) : changed.length ? (
          <>
            <b>What-if numbers</b>
            <span>Changed on a copy: {list}</span>
          </>
        ) : (
          <span>These are the recorded numbers. A change here is made on a copy, never on your tensors.</span>
        )}
        {(isCopy || refusal) && (
          <button
            type="button"
            class="nbt-action"
            onClick={(event) => {
              // Resetting removes this button. Move the focus first, or key presses would go to the notebook.
              focusViewer(event.currentTarget);
              experiment.reset();
            }}
          >
            Reset
          </button>
        )}
      </p>
      {refusal && (
        <div role="alert">
          {refusal.split("`").map((part, i) => (i % 2 ? <code key={i}>{part}</code> : part))}
        </div>
      )}
    </div>
  );
}
