import { useState } from "preact/hooks";
import { isFold } from "../model/tape.ts";
import { useViewer } from "../state.ts";
import { RequestedTensor } from "./RequestedTensor.tsx";

/** The weights of the attention in the selected card, or else of the last one before it. */
export function AttentionTab() {
  const state = useViewer();
  const { tape } = state;
  const subject = state.subject.value;
  const place = `${subject?.item.id} ${subject?.op}`;
  const [choice, choose] = useState<{ place: string; op: number }>();
  const done = (tape.scene.attention ?? []).filter(
    ({ op }) => (tape.forwardAt[op] ?? 0) <= state.position.value,
  );
  const fold = subject && subject.op === undefined && isFold(subject.item) ? subject.item : undefined;
  const shown =
    done.find(({ op }) => choice?.place === place && op === choice.op) ??
    done.find(({ op }) => fold && fold.first <= op && op <= fold.last) ??
    done.findLast(({ op }) => op <= (fold?.last ?? subject?.op ?? 0)) ??
    done[0];
  if (!shown) return <p class="nbt-hint">Step forward until an attention has run.</p>;
  const isRepeated = (name: string) => done.filter((other) => other.name === name).length > 1;
  return (
    <>
      <p class="nbt-heading">
        <select
          aria-label="Attention"
          value={shown.op}
          onChange={(event) => choose({ place, op: Number(event.currentTarget.value) })}
        >
          {done.map(({ op, name }) => (
            <option key={op} value={op}>
              {isRepeated(name) ? `${name} (op ${op})` : name}
            </option>
          ))}
        </select>
        <span>Each query's weights for the keys, before dropout</span>
      </p>
      <RequestedTensor key={shown.op} tensor={{ value: shown.value, of: "attention" }} />
    </>
  );
}
