import { formatShape } from "../model/format.ts";
import type { Value } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { Descent } from "./Descent.tsx";
import { experiments } from "./experiment.ts";
import { elementsOf, isFloat, scalarOf, whyNoWhatIf } from "./leaves.ts";
import { NumberField } from "./NumberField.tsx";
import { SlopePlot } from "./SlopePlot.tsx";

export const TAB = "What if";

export function WhatIfTab() {
  const state = useViewer();
  const { tape } = state;
  const experiment = experiments.use();
  const reason = whyNoWhatIf(state);
  if (reason) return <p class="nbt-hint">{reason}</p>;

  const leaves = experiment.leaves.value.filter((leaf) => elementsOf(tape, leaf));
  const scalars = leaves.filter((leaf) => scalarOf(tape, leaf) !== undefined);
  const chosen =
    experiment.leaves.value.find(({ index }) => index === experiment.chosen.value) ??
    scalars.find(({ gradients }) => gradients.length) ??
    leaves[0];
  return (
    <div class="nbt-bench">
      <div class="nbt-knobs">
        {leaves.length > 0 && (
          <div class="nbt-leaves">
            {leaves.map((leaf) => (
              <LeafRow key={leaf.index} leaf={leaf} chosen={leaf === chosen} />
            ))}
          </div>
        )}
        <Descent />
      </div>
      <div class="nbt-study">
        {chosen ? (
          <LeafDetails key={chosen.index} leaf={chosen} />
        ) : (
          <p class="nbt-hint">No leaf on screen is small enough to type in. Open a group to see its own.</p>
        )}
      </div>
    </div>
  );
}

function LeafRow({ leaf, chosen }: { leaf: Value; chosen: boolean }) {
  const experiment = experiments.use();
  const number = scalarOf(useViewer().tape, leaf);
  const choose = () => {
    experiment.chosen.value = leaf.index;
  };
  return (
    <div class="nbt-leaf" data-chosen={chosen}>
      <button type="button" class="nbt-heading" aria-pressed={chosen} title={leaf.name} onClick={choose}>
        <b>{leaf.name}</b>
        {number === undefined && <span>{formatShape(leaf.shape)}</span>}
      </button>
      {number !== undefined && <NumberField value={leaf} element={0} number={number} label={leaf.name} />}
    </div>
  );
}

function LeafDetails({ leaf }: { leaf: Value }) {
  const { tape } = useViewer();
  const [number, elements] = [scalarOf(tape, leaf), elementsOf(tape, leaf)];
  if (!elements) {
    return (
      <p class="nbt-hint">
        <b>{leaf.name}</b> is too large to type in, or is not real. Change it with <code>tape.what_if</code>.
      </p>
    );
  }
  if (number !== undefined) {
    if (isFloat(leaf)) return <SlopePlot leaf={leaf} number={number} />;
    return (
      <p class="nbt-hint">
        <b>{leaf.name}</b> is {leaf.dtype}, so there is no slope along it.
      </p>
    );
  }
  const columns = leaf.shape.at(-1) ?? 1;
  const isMatrix = leaf.shape.length > 1;
  const place = (i: number) => (isMatrix ? `${Math.floor(i / columns)}, ${i % columns}` : i);
  return (
    <div class="nbt-elements" style={isMatrix ? { "--columns": columns } : undefined}>
      {elements.map((number, i) => (
        <NumberField key={i} value={leaf} element={i} number={number} label={`${leaf.name}[${place(i)}]`} />
      ))}
    </div>
  );
}

/** In the Value tab, under a leaf's name. */
export function LeafEditor({ value, of }: { value: Value; of: string }) {
  const state = useViewer();
  const experiment = experiments.use();
  if (of !== "data" || !experiment.leaves.value.includes(value) || !elementsOf(state.tape, value))
    return null;
  const number = scalarOf(state.tape, value);
  const open = () => {
    experiment.chosen.value = value.index;
    state.tab.value = TAB;
  };
  return (
    <p class="nbt-supposing">
      {number === undefined ? (
        <button type="button" class="nbt-link" onClick={open}>
          Try other numbers
        </button>
      ) : (
        <>
          What if {value.name} ={" "}
          <NumberField key={value.index} value={value} element={0} number={number} label={value.name} />
        </>
      )}
    </p>
  );
}
