import { counted } from "../model/format.ts";
import { gradientAt } from "../model/moment.ts";
import type { Fold, Value } from "../model/scene.ts";
import { isFold } from "../model/tape.ts";
import { useViewer } from "../state.ts";
import { ExplanationView } from "./ExplanationView.tsx";

export function ChainRuleTab() {
  const state = useViewer();
  const { tape } = state;
  const subject = state.subject.value;
  if (!subject) return <p class="nbt-hint">Step forward. Each op has a rule for passing a gradient back.</p>;

  const { item, op } = subject;
  if (isFold(item) && op === undefined) return <FoldHint fold={item} />;
  const isLeaf = item.kind === "leaf" || item.kind === "parameter";
  if (isLeaf && item.values[0] !== undefined && (op === undefined || state.selection.value)) {
    return <LeafExplanation value={tape.value(item.values[0])} />;
  }
  // A selected op is shown at the last step that the timeline has taken through it.
  let at = state.position.value - 1;
  while (at >= 0 && tape.steps[at]?.op !== op) at--;
  const step = tape.steps[at];
  return step ? <ExplanationView step={step} /> : <p class="nbt-hint">This op has not run yet.</p>;
}

/** A leaf passes nothing on, so it shows how its own gradient came about. */
function LeafExplanation({ value }: { value: Value }) {
  const { tape, moment } = useViewer();
  const arrival = gradientAt(value, moment.value)?.arrived.at(-1);
  const step = arrival && tape.steps[arrival.at - 1];
  if (step?.phase === "backward") return <ExplanationView step={step} only={value.index} />;
  return (
    <p class="nbt-hint">
      The chain rule ends at <b>{value.name}</b>.{" "}
      {value.requiresGrad ? "No op has passed it a gradient so far." : "It does not require grad."}
    </p>
  );
}

function FoldHint({ fold }: { fold: Fold }) {
  const state = useViewer();
  return (
    <p class="nbt-hint">
      <b>{fold.title}</b> holds {counted(fold.last - fold.first + 1, "op")}. A gradient goes back through them
      one at a time, each with its own rule.{" "}
      {!state.drawing.value.open.has(fold.id) && (
        <button type="button" class="nbt-link" onClick={() => state.toggleFold(fold)}>
          Open the group
        </button>
      )}
    </p>
  );
}
