import { useState } from "preact/hooks";
import { formatNumber } from "../model/format.ts";
import type { Value } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { followDrag } from "./drag.ts";
import { experiments } from "./experiment.ts";
import { afterDrag, isFloat } from "./leaves.ts";

const PIXELS_PER_KEY: Record<string, number> = { ArrowUp: 10, ArrowDown: -10 };

interface Props {
  value: Value;
  element: number;
  number: number;
  label: string;
}

/** One element of a leaf, to type, to drag, or to nudge with the arrow keys. */
export function NumberField({ value, element, number, label }: Props) {
  const { precision } = useViewer();
  const experiment = experiments.use();
  // What is being typed, which no answer may overwrite.
  const [draft, setDraft] = useState<string>();
  const text = isFloat(value) ? formatNumber(number, precision + 1) : String(number);

  function enter(typed: string) {
    setDraft(typed);
    if (typed !== "" && Number.isFinite(Number(typed))) experiment.set(value, element, Number(typed));
  }

  return (
    <input
      class="nbt-field"
      type="number"
      step="any"
      aria-label={label}
      value={draft ?? (Number.isFinite(number) ? text : "")}
      placeholder={text}
      onInput={(event) => enter(event.currentTarget.value)}
      onFocus={() => {
        experiment.chosen.value = value.index;
      }}
      onBlur={() => setDraft(undefined)}
      onKeyDown={(event) => {
        const pixels = PIXELS_PER_KEY[event.key];
        if (event.key === "Enter") setDraft(undefined);
        if (!pixels) return;
        event.preventDefault();
        enter(String(afterDrag(value, Number(draft || number), pixels, experiment.scaleOf(value))));
      }}
      onPointerDown={(event) => {
        // Once the field has the caret, a drag selects its text.
        if (event.button || event.currentTarget.matches(":focus")) return;
        const [field, scale] = [event.currentTarget, experiment.scaleOf(value)];
        followDrag(event, (pixels) => {
          field.blur();
          experiment.set(value, element, afterDrag(value, number, pixels, scale));
        });
      }}
    />
  );
}
