import { FeatureSlot } from "../features.tsx";
import { tangentAt } from "../model/moment.ts";
import type { Value } from "../model/scene.ts";
import { isFold } from "../model/tape.ts";
import { type Subject, useViewer } from "../state.ts";
import { TensorView } from "../tensor/TensorView.tsx";
import { type Term, Terms } from "./Terms.tsx";
import { WithValue } from "./WithValue.tsx";

export function ValueTab() {
  return <WithValue>{(value, subject) => <ValueOf value={value} subject={subject} />}</WithValue>;
}

function ValueOf({ value, subject: { item } }: { value: Value; subject: Subject }) {
  const { tape, moment } = useViewer();
  const tangent = tangentAt(value, moment.value);
  const inputs = (tape.edgesInto.get(item.id) ?? []).flatMap(({ source }): Term[] => {
    const from = tape.nodes.get(source);
    const only = from?.outputs === 1 ? from.values[0] : undefined;
    return from ? [{ item: from, preview: only === undefined ? undefined : tape.value(only).data }] : [];
  });
  const call = isFold(item) ? undefined : item.call;
  return (
    <>
      <FeatureSlot at="Editor" value={value} of="data" />
      <TensorView tensor={{ value: value.index, of: "data" }} preview={value.data} />
      {tangent !== undefined && (
        <>
          <p class="nbt-heading">
            <span>Tangent</span>
          </p>
          <TensorView tensor={{ value: value.index, of: "tangent" }} preview={tangent} />
        </>
      )}
      {call && (
        <div class="nbt-neighbours">
          <code class="nbt-call">{call}</code>
          <Terms label="where" terms={inputs} of="data" />
        </div>
      )}
    </>
  );
}
