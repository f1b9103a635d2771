import { useState } from "preact/hooks";
import { counted, formatNumber } from "../model/format.ts";
import { useViewer } from "../state.ts";
import { axis, pathThrough } from "./axes.ts";
import { experiments } from "./experiment.ts";

const [WIDTH, HEIGHT, INSET] = [84, 34, 4];

export function Descent() {
  const { tape } = useViewer();
  const experiment = experiments.use();
  const [typed, setTyped] = useState(String(experiment.rate.peek()));
  if (!tape.scene.passes) return <p class="nbt-hint">No backward pass has run, so there is no way down.</p>;

  function descend() {
    if (typed === "") experiment.refusal.value = "The learning rate must be a number, such as 0.1.";
    else experiment.descend();
  }

  return (
    <div class="nbt-descent">
      <p>
        <button
          type="button"
          class="nbt-action"
          title="Move every leaf one step against its gradient"
          onClick={descend}
        >
          Descend
        </button>
        <label>
          Learning rate
          <input
            class="nbt-field"
            type="number"
            step="any"
            value={typed}
            onInput={({ currentTarget: { value } }) => {
              setTyped(value);
              if (value !== "") experiment.rate.value = Number(value);
            }}
          />
        </label>
      </p>
      <LossCurve losses={experiment.losses.value} name={experiment.lossAndSlopes.value?.output ?? "loss"} />
    </div>
  );
}

function LossCurve({ losses, name }: { losses: number[]; name: string }) {
  const { precision } = useViewer();
  const [first, last] = [losses[0], losses.at(-1)];
  if (first === undefined || last === undefined) return <div class="nbt-losses" />;
  const across = axis([0, losses.length - 1], [INSET, WIDTH - INSET]);
  const up = axis(losses, [HEIGHT - INSET, INSET]);
  const shown = (loss: number) => (Number.isFinite(loss) ? formatNumber(loss, precision) : `${loss}`);
  return (
    <div class="nbt-losses">
      <svg role="img" aria-label={`${name} after each step`} width={WIDTH} height={HEIGHT}>
        <path class="nbt-curve" d={pathThrough(losses.map((loss, i) => [across.at(i), up.at(loss)]))} />
        {Number.isFinite(last) && <circle cx={across.at(losses.length - 1)} cy={up.at(last)} r={2.5} />}
      </svg>
      <p>
        <code>{`${shown(first)} → ${shown(last)}`}</code>
        <span>{`${name}, ${counted(losses.length - 1, "step")}`}</span>
      </p>
    </div>
  );
}
