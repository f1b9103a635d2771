import { useEffect, useRef, useState } from "preact/hooks";
import type { Value } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { useRequest } from "../useRequest.ts";
import { EditButtons } from "./EditButtons.tsx";
import { reasonOf } from "./Program.ts";
import { Sentence } from "./Sentence.tsx";
import type { Change } from "./session.ts";

interface Props {
  value: Value;
  of: Change["of"];
}

export function Editor({ value, of }: Props) {
  const state = useViewer();
  const report = state.program.report.value;
  if (report?.status !== "paused" || state.position.value < state.end) return null;
  if (of === "data" ? !report.editable.includes(value.index) : !value.requiresGrad) return null;
  const Fields = of === "data" ? Form : GradientForm;
  return <Fields key={`${value.index} ${of} ${state.end}`} value={value} of={of} />;
}

/** In place of a box that would refuse every number, it offers the gradients that can still be edited. */
function GradientForm({ value, of }: Props) {
  const { tape, moment } = useViewer();
  const { step } = moment.value;
  const { answer } = useRequest("too-late", { value: value.index });
  const wasJustPassedOn = step?.phase === "backward" && step.op === tape.makerOf(value);
  if (!(answer ?? wasJustPassedOn)) return <Form value={value} of={of} />;
  return (
    <div class="nbt-editor">
      <span class="nbt-hint">Backward has passed this gradient on.</span>
      <EditButtons />
    </div>
  );
}

function Form({ value, of }: Props) {
  const { host, program } = useViewer();
  const [number, setNumber] = useState("");
  const [index, setIndex] = useState("");
  const [refusal, setRefusal] = useState("");
  const field = useRef<HTMLInputElement>(null);
  const takesFocus = program.toEdit.value === value.index;

  useEffect(() => {
    if (!takesFocus) return;
    field.current?.focus();
    program.toEdit.value = undefined;
  }, [takesFocus, program]);

  function change(way: Change["way"], by: string) {
    setRefusal(by.trim() ? "" : "Type a number first.");
    if (!by.trim()) return;
    const request = host.request("edit", { value: value.index, of, way, number: by, index });
    request.catch((error) => setRefusal(reasonOf(error)));
  }

  return (
    <form
      class="nbt-editor"
      onSubmit={(event) => {
        event.preventDefault();
        change("set", number);
      }}
    >
      {value.shape.some((size) => size > 1) && (
        <input
          aria-label="Element"
          placeholder={`all, or ${value.shape.map(() => 0).join(", ")}`}
          style={{ width: `${9 + 3 * value.shape.length}ch` }}
          value={index}
          onInput={(event) => setIndex(event.currentTarget.value)}
        />
      )}
      <input
        ref={field}
        aria-label={of === "data" ? "New value" : "New gradient"}
        placeholder="number"
        value={number}
        onInput={(event) => setNumber(event.currentTarget.value)}
      />
      <button type="submit" class="nbt-pill" title="Replace it with this number">
        Set
      </button>
      <button
        type="button"
        class="nbt-pill"
        title="Multiply it by this number"
        onClick={() => change("scale", number)}
      >
        Scale
      </button>
      <button type="button" class="nbt-pill" onClick={() => change("set", "0")}>
        Zero
      </button>
      {refusal && (
        <p class="nbt-failure" role="alert">
          <Sentence text={refusal} />
        </p>
      )}
    </form>
  );
}
