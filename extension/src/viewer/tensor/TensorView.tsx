import { useMemo, useState } from "preact/hooks";
import { nonfiniteLabel, previewText } from "../model/format.ts";
import type { Detail, TensorKey } from "../model/host.ts";
import type { Preview } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { useRequest } from "../useRequest.ts";
import { HeatMap, heatMapSize } from "./HeatMap.tsx";
import { thumbnail } from "./heat.ts";
import { NumberTable } from "./NumberTable.tsx";
import { Summary } from "./Summary.tsx";

interface Props {
  tensor: TensorKey;
  preview: number;
  shape: number[];
}

const MAX_IN_TABLE = 36;
const WHY_MISSING: Record<string, string> = {
  "not kept": "This tensor was not kept.",
  "no data": "This tensor has a shape but no data.",
  uninitialised: "This tensor is uninitialised: nothing has written to it yet.",
  empty: "This tensor is empty.",
};

function Missing({ reason }: { reason: string }) {
  return <p class="nbt-hint">{WHY_MISSING[reason] ?? `A ${reason} tensor cannot be drawn.`}</p>;
}

/** A tensor in the inspector. Only one too large for the scene to hold is asked for. */
export function TensorView({ tensor, preview: index, shape }: Props) {
  const { tape, precision } = useViewer();
  const preview = tape.preview(index);
  if ("missing" in preview) return <Missing reason={preview.missing} />;
  if ("cells" in preview)
    return <Fetched key={JSON.stringify(tensor)} tensor={tensor} preview={preview} shape={shape} />;
  if (preview.numbers.length > 1) return <NumberTable {...preview} of={tensor.of} />;
  const partial = tensor.of === "gradient" && tensor.arrived !== undefined;
  return (
    <p class="nbt-scalar" data-role={tensor.of} data-fault={nonfiniteLabel(preview)}>
      {tensor.of === "gradient" && "∇ "}
      {previewText(preview, precision)}
      {partial && " + …"}
    </p>
  );
}

function Fetched({ tensor, preview, shape }: { tensor: TensorKey; preview: Preview; shape: number[] }) {
  const [index, setIndex] = useState<number[]>();
  const [around, setAround] = useState<[number, number]>();
  const { answer, error } = useRequest("tensor", { ...tensor, index, around });
  // While another slice is on its way, the last one stays, labelled with its own index.
  const { scene } = useViewer().tape;
  const last = useMemo((): { current?: Detail } => ({}), [scene]);
  if (answer && "missing" in answer) return <Missing reason={answer.missing} />;
  const sketch = answer && "sketch" in answer ? answer : undefined;
  if (answer && "numbers" in answer) last.current = answer;
  const detail = last.current;
  if (sketch || !detail) {
    const [rows = 1, columns = 1] = [1, ...shape].slice(-2);
    return (
      <div class="nbt-tensor">
        <div class="nbt-figure">
          <img
            class="nbt-heat"
            alt="Thumbnail"
            src={thumbnail(preview, tensor.of)}
            style={heatMapSize(rows, columns)}
          />
        </div>
        {sketch ? (
          <div class="nbt-beside">
            <Summary statistics={sketch.statistics} of={tensor.of} />
            <p class="nbt-hint">
              {sketch.why ?? (
                <>
                  Only this summary was kept. Raise <code>max_bytes</code> to keep the whole tensor.
                </>
              )}
            </p>
          </div>
        ) : (
          <p class={error ? "nbt-hint" : "nbt-hint nbt-waiting"}>{error ?? "Waiting for the full tensor…"}</p>
        )}
      </div>
    );
  }
  const chosen = index ?? detail.index;
  const isExact = detail.block[0] * detail.block[1] === 1;
  return (
    <div class="nbt-tensor">
      <div class="nbt-figure">
        {isExact && detail.numbers.length <= MAX_IN_TABLE ? (
          <NumberTable {...detail} of={tensor.of} />
        ) : (
          <HeatMap
            detail={detail}
            of={tensor.of}
            zoomed={around !== undefined && !error}
            zoomTo={setAround}
          />
        )}
      </div>
      <div class="nbt-beside">
        {detail.shape.slice(0, -2).map(
          (size, axis) =>
            size > 1 && (
              <label key={axis} class="nbt-slice">
                Axis {axis}
                <input
                  type="range"
                  min={0}
                  max={size - 1}
                  value={chosen[axis]}
                  onInput={(event) => setIndex(chosen.with(axis, event.currentTarget.valueAsNumber))}
                />
                <code>{chosen[axis]}</code>
              </label>
            ),
        )}
        {error && <p class="nbt-hint">{error}</p>}
        <Summary statistics={detail.statistics} of={tensor.of} />
      </div>
    </div>
  );
}
