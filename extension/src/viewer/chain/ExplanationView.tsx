import { useState } from "preact/hooks";
import { explanationKey, type StepKey } from "../model/explanation.ts";
import { useViewer } from "../state.ts";
import { useRequest } from "../useRequest.ts";
import { CopyButton } from "./CopyButton.tsx";
import { Equation } from "./Maths.tsx";
import { PartView } from "./PartView.tsx";

/** The explanation of one step. With `only`, just the parts about that value's gradient. */
export function ExplanationView({ step: { phase, op, pass }, only }: { step: StepKey; only?: number }) {
  const { tape, isQuizzing } = useViewer();
  const key = explanationKey({ phase, op, pass });
  const inScene = tape.scene.accounts[key];
  const { answer, error } = useRequest("account", inScene ? undefined : { phase, op, pass });
  const [choice, choose] = useState({ key, index: 0 });
  // A large picture comes as colours. Its numbers are asked for once the pointer has been on it.
  const [pointedAt, setPointedAt] = useState<string>();
  const exact = useRequest("account", pointedAt === key ? { phase, op, pass, numbers: true } : undefined);
  const explanation = inScene ?? answer;
  if (!explanation)
    return <p class={error ? "nbt-hint" : "nbt-hint nbt-waiting"}>{error ?? "Working it out…"}</p>;

  const parts = explanation.parts.filter(({ value }) => only === undefined || value === only);
  // Parts with pictures are tall, so show one at a time.
  const oneAtATime = parts.length > 1 && parts.some(({ picture }) => picture.length);
  const chosen = parts[choice.key === key ? choice.index : 0] ?? parts[0];
  return (
    <>
      <div class="nbt-account" data-phase={phase === "tangent" ? phase : "backward"}>
        {oneAtATime && (
          <div class="nbt-turns">
            {parts.map((part, index) => (
              <button
                key={index}
                type="button"
                aria-pressed={part === chosen}
                onClick={() => choose({ key, index })}
              >
                {part.title}
              </button>
            ))}
          </div>
        )}
        {parts.map(
          (part, index) =>
            (!oneAtATime || part === chosen) && (
              <PartView
                key={`${key} ${index}`}
                part={part}
                place={{ phase, op, pass, part: explanation.parts.indexOf(part) }}
                exact={{
                  answer: exact.answer?.parts[explanation.parts.indexOf(part)]?.picture,
                  error: exact.error,
                  ask: () => setPointedAt(key),
                }}
              />
            ),
        )}
        {explanation.ahead?.length && !isQuizzing ? (
          <div class="nbt-way-back">
            <p class="nbt-hint">On the way back:</p>
            {explanation.ahead.map((formula, index) => (
              <Equation key={index} {...formula} />
            ))}
          </div>
        ) : null}
        {explanation.note && <p class="nbt-hint">{explanation.note}</p>}
      </div>
      {explanation.saved && <p class="nbt-footnote">{explanation.saved}</p>}
      {explanation.latex && <CopyButton key={key} latex={explanation.latex} />}
    </>
  );
}
