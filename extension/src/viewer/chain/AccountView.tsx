import { useState } from "preact/hooks";
import { accountKey, type Part, type StepKey } from "../model/account.ts";
import { useViewer } from "../state.ts";
import { useRequest } from "../useRequest.ts";
import { CopyButton } from "./CopyButton.tsx";
import { Equation } from "./Maths.tsx";
import { RowView } from "./RowView.tsx";

/** The account of one step or, with `only`, what it says of that value's gradient. */
export function AccountView({ step: { phase, op, pass }, only }: { step: StepKey; only?: number }) {
  const { tape, isQuizzing } = useViewer();
  const key = accountKey({ phase, op, pass });
  const held = tape.scene.accounts[key];
  const { answer, error } = useRequest("account", held ? undefined : { phase, op, pass });
  const [choice, choose] = useState({ key, index: 0 });
  const account = held ?? answer;
  if (!account)
    return <p class={error ? "nbt-hint" : "nbt-hint nbt-waiting"}>{error ?? "Working it out…"}</p>;

  const parts = account.parts.filter(({ value }) => only === undefined || value === only);
  // Pictures are tall, so they take turns.
  const inTurn = parts.length > 1 && parts.some(({ picture }) => picture.length);
  const chosen = parts[choice.key === key ? choice.index : 0] ?? parts[0];
  return (
    <>
      <div class="nbt-account" data-phase={phase === "tangent" ? phase : "backward"}>
        {inTurn && (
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
            (!inTurn || part === chosen) && <PartView key={`${key} ${index}`} part={part} op={op} />,
        )}
        {account.ahead?.length && !isQuizzing ? (
          <div class="nbt-way-back">
            <p class="nbt-hint">On the way back:</p>
            {account.ahead.map((formula, index) => (
              <Equation key={index} {...formula} />
            ))}
          </div>
        ) : null}
        {account.note && <p class="nbt-hint">{account.note}</p>}
      </div>
      {account.saved && <p class="nbt-footnote">{account.saved}</p>}
      {account.latex && <CopyButton latex={account.latex} />}
    </>
  );
}

function PartView({ part, op }: { part: Part; op: number }) {
  const { call, rule, numbers = "", where = [], picture, text } = part;
  return (
    <div class="nbt-part">
      {call && <code>{call}</code>}
      {/* A picture has the numbers and shapes. */}
      {rule && <Equation rule={rule} numbers={picture.length ? "" : numbers} where={where} />}
      {picture.length > 0 && <RowView row={picture} op={op} />}
      {text && <p>{text}</p>}
    </div>
  );
}
