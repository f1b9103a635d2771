import { FeatureSlot } from "../features.tsx";
import { focusViewer } from "../focus.ts";
import { previewText } from "../model/format.ts";
import type { TensorKey } from "../model/host.ts";
import { flowsAt, type GradientSoFar, gradientAt, omittedPassAt } from "../model/moment.ts";
import type { Value } from "../model/scene.ts";
import { type Subject, useViewer } from "../state.ts";
import { TensorView } from "../tensor/TensorView.tsx";
import { type Term, Terms } from "./Terms.tsx";
import { WithValue } from "./WithValue.tsx";

export function GradientTab() {
  return <WithValue>{(value, subject) => <GradientOf value={value} subject={subject} />}</WithValue>;
}

function GradientOf({ value, subject }: { value: Value; subject: Subject }) {
  const state = useViewer();
  const { tape } = state;
  const moment = state.moment.value;
  const soFar = gradientAt(value, moment);
  const editor = <FeatureSlot at="Editor" value={value} of="gradient" />;
  const { isLive } = state.program;
  const omitted = omittedPassAt(value, moment);
  if (omitted !== undefined) return <LoadPass pass={omitted} />;
  if (!soFar) {
    return (
      <>
        {editor}
        <p class="nbt-hint">{whyNone(value, isLive)}</p>
      </>
    );
  }

  const { gradient, arrived, complete, preview } = soFar;
  const count = arrived.reduce((sum, arrival) => sum + arrival.count, 0);
  const tensor: TensorKey = {
    value: value.index,
    of: "gradient",
    pass: gradient.pass,
    arrived: complete ? undefined : count,
  };
  const received = arrived.flatMap(({ from, glance: preview }): Term[] => {
    const item = tape.item(from);
    return item ? [{ item, preview }] : [];
  });
  const sent = (tape.edgesInto.get(subject.item.id) ?? []).flatMap(({ source, flows }): Term[] => {
    const item = tape.item(source);
    const flow = flowsAt(flows, moment).begun.find(({ pass }) => pass === gradient.pass);
    return item && flow ? [{ item, preview: flow.glance }] : [];
  });
  const remarks = remarksOn(soFar, isLive, (index) => {
    const found = tape.preview(index);
    return "missing" in found ? undefined : previewText(found, state.precision);
  });
  if (tape.scene.passes > 1) remarks.unshift(`From backward pass ${gradient.pass + 1}.`);
  if (complete && (value.kind === "leaf" || value.kind === "parameter"))
    remarks.push("This is one pass's gradient. .grad is the sum of all passes since it was last cleared.");
  return (
    <>
      {editor}
      {preview !== undefined && <TensorView tensor={tensor} preview={preview} shape={value.shape} />}
      <div class="nbt-neighbours">
        <Terms label={received.length > 1 ? "Sum of" : "Comes from"} terms={received} of="gradient" summed />
        <Terms label="Passes on to" terms={sent} of="gradient" />
      </div>
      {remarks.length > 0 && <p class="nbt-hint">{remarks.join(" ")}</p>}
    </>
  );
}

function LoadPass({ pass }: { pass: number }) {
  const state = useViewer();
  return (
    <p class="nbt-hint">
      Its gradient from backward pass {pass + 1} is not loaded, since the tape has so many.{" "}
      <button
        type="button"
        class="nbt-link"
        onClick={(event) => {
          focusViewer(event.currentTarget);
          state.statusMessage.value = `Asking for pass ${pass + 1}…`;
          void state.refold(new Set([...state.drawing.value.open, `pass${pass}`]));
        }}
      >
        Load it
      </button>
    </p>
  );
}

function remarksOn(
  { gradient, arrived, complete }: GradientSoFar,
  isLive: boolean,
  shown: (preview: number) => string | undefined,
) {
  const remarks: string[] = [];
  const sum = arrived.at(-1)?.sum;
  if (gradient.seeded)
    remarks.push(`The backward pass starts here, with ${arrived.length ? "a" : "this"} seed.`);
  const allArrived = arrived.length === gradient.arrivals.length;
  if (!complete)
    remarks.push(
      allArrived && !isLive ? "The pass ended before this was complete." : "More contributions are to come.",
    );
  else if (!gradient.seeded && sum === undefined) remarks.push("It came from a use outside the tape.");
  else if (!gradient.seeded && sum !== undefined) {
    const [expected, total] = [shown(sum), shown(gradient.total)];
    // Say nothing if a fold's contributions were summed first. That order can round differently from torch's.
    if (expected && total && total !== expected && arrived.every(({ count }) => count === 1)) {
      remarks.push(
        `The contributions come to ${expected}. A hook, an edit or a use outside the tape changed that.`,
      );
    }
  }
  return remarks;
}

function whyNone(value: Value, isLive: boolean): string {
  if (value.gradients.length || value.omitted || (isLive && value.requiresGrad))
    return "No gradient yet. Step forward until the backward pass gets here.";
  return value.requiresGrad
    ? "No backward pass reached this value."
    : "This value does not require grad, so it gets no gradient.";
}
