import { useState } from "preact/hooks";
import { focusViewer } from "../focus.ts";
import type { Value } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { usePicked } from "../tensor/picked.ts";
import { experiments } from "../whatif/experiment.ts";
import { hasGradient, inquiries, queryFor } from "./inquiry.ts";

/** Beside a value's name: "Differentiate from here", and beside a gradient's, "Why?". */
export function Ask({ value, of }: { value: Value; of: "data" | "gradient" }) {
  const { tape } = useViewer();
  const isOffered =
    of === "gradient" ? hasGradient(value) : /float|complex/.test(value.dtype) && !tape.scene.session;
  return isOffered ? <AskAbout key={value.index} value={value} of={of} /> : null;
}

function AskAbout({ value, of }: { value: Value; of: "data" | "gradient" }) {
  const state = useViewer();
  const { text, index, type } = usePicked(value.index);
  const [refused, refuse] = useState<string>();
  const { shape, name } = value;
  const [first, last] = [shape.map(() => 0), shape.map((size) => size - 1)].map((at) => at.join(", "));

  function ask(event: Event) {
    event.preventDefault();
    const fits = (at: number, axis: number) =>
      Number.isInteger(at) && at >= -(shape[axis] ?? 0) && at < (shape[axis] ?? 0);
    if (index && (index.length !== shape.length || !index.every(fits))) return refuse(text);
    // This form may be about to go, and would take the focus with it.
    focusViewer(event.currentTarget as Element);
    if (of === "gradient") inquiries.of(state).ask({ ...queryFor(state, value), index });
    else experiments.of(state).differentiate({ value: value.index, index });
  }

  return (
    <>
      <form class="nbt-inquire" data-of={of} onSubmit={ask}>
        {shape.some((size) => size > 1) && (
          <input
            aria-label="Element"
            title={`Click an element, or type an index such as ${shape.map(() => 0).join(", ")}. Leave it empty for the whole tensor.`}
            placeholder={of === "gradient" ? "index or norm" : "index or sum"}
            value={text}
            onInput={(event) => type(event.currentTarget.value)}
          />
        )}
        <button type="submit" class="nbt-action">
          {of === "gradient" ? "Why?" : "Differentiate from here"}
        </button>
      </form>
      {refused === text && (
        <p class="nbt-failure" role="alert">
          An element of {name} has an index from [{first}] to [{last}].
        </p>
      )}
    </>
  );
}
