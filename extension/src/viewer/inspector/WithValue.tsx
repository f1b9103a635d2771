import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { toggle } from "../explore/moves.ts";
import { focusViewer } from "../focus.ts";
import { counted, formatShape } from "../model/format.ts";
import type { Value } from "../model/scene.ts";
import { isFold } from "../model/tape.ts";
import { type Subject, useViewer } from "../state.ts";

/** Finds the value that a tab is about and heads it with its name, or says why there is none. */
export function WithValue({ children }: { children: (value: Value, subject: Subject) => ComponentChildren }) {
  const state = useViewer();
  const [choice, choose] = useState({ id: "", output: 0 });
  const subject = state.subject.value;
  if (!subject)
    return <p class="nbt-hint">Step forward to run the first op, or click an input to look at it.</p>;

  const { item, op } = subject;
  const position = state.position.value;
  const values = item.values.map((index) => state.tape.value(index));
  const value = values[choice.id === item.id ? choice.output : 0];
  const failure = item.failure && item.failure.at <= position && (
    <p class="nbt-failure">
      {item.failure.error}
      {item.failure.shapes.length > 0 && <span>Input shapes: {item.failure.shapes.join(" and ")}</span>}
    </p>
  );
  const isResult =
    value && value.at <= position && (op === undefined || value.at === state.tape.forwardAt[op]);
  if (isFold(item) && !isResult) {
    return (
      <>
        {failure}
        <p class="nbt-hint">
          {op === undefined ? "Its ops are" : "This op is"} folded inside <b>{item.title}</b>.{" "}
          <button
            type="button"
            class="nbt-link"
            onClick={(event) => {
              // This button is about to go, and would take the focus with it.
              focusViewer(event.currentTarget);
              void toggle(state, item, op);
            }}
          >
            Open the group
          </button>
        </p>
      </>
    );
  }
  if (!value) return failure || <p class="nbt-hint">This op returned no tensor.</p>;
  const facts = [formatShape(value.shape), value.dtype, ...(value.device === "cpu" ? [] : [value.device])];
  if (isFold(item) && item.path) facts.unshift(`output of ${item.title}`);
  if (value.state > 1) facts.push(`after ${counted(value.state - 1, "write")} in place`);
  return (
    <>
      <p class="nbt-heading">
        {values.length > 1 ? (
          <select
            aria-label="Output"
            value={values.indexOf(value)}
            onChange={(event) => choose({ id: item.id, output: Number(event.currentTarget.value) })}
          >
            {values.map(({ index, name }, output) => (
              <option key={index} value={output}>
                {name}
              </option>
            ))}
          </select>
        ) : (
          <b>{value.name}</b>
        )}
        <span>{facts.join(" · ")}</span>
      </p>
      {children(value, subject)}
      {failure}
    </>
  );
}
