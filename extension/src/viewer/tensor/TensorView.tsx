import { nonfiniteLabel, previewText } from "../model/format.ts";
import type { TensorKey } from "../model/host.ts";
import { useViewer } from "../state.ts";
import { thumbnail } from "./heat.ts";
import { Missing } from "./Missing.tsx";
import { NumberTable } from "./NumberTable.tsx";
import { usePicked } from "./picked.ts";
import { RequestedTensor } from "./RequestedTensor.tsx";

/** A tensor in the inspector. Only one that has labels, or is too large for the scene, is asked for. */
export function TensorView({ tensor, preview: index }: { tensor: TensorKey; preview: number }) {
  const { tape, precision } = useViewer();
  const preview = tape.preview(index);
  const { shape, axes = [], labelled } = tape.value(tensor.value);
  const picked = usePicked(tensor.value);
  if ("missing" in preview) return <Missing reason={preview.missing} />;
  if ("numbers" in preview && preview.numbers.length === 1) {
    const partial = tensor.of === "gradient" && tensor.arrived !== undefined;
    return (
      <p class="nbt-scalar" data-role={tensor.of} data-fault={nonfiniteLabel(preview)}>
        {tensor.of === "gradient" && "∇ "}
        {previewText(preview, precision)}
        {partial && " + …"}
      </p>
    );
  }
  const fromScene =
    "numbers" in preview ? (
      <NumberTable
        {...preview}
        of={tensor.of}
        down={shape.length > 1 ? { name: axes[0] } : undefined}
        across={{ name: axes.at(-1) }}
        marked={shape.length > 1 ? picked.index : [0, picked.index?.[0]]}
        pick={(row, column) => picked.toggle(shape.length > 1 ? [row, column] : [column])}
      />
    ) : (
      <>
        <img class="nbt-stand-in" alt="Thumbnail" src={thumbnail(preview, tensor.of)} />
        <p class="nbt-readout">{preview.part}</p>
      </>
    );
  if ("numbers" in preview && !labelled) return fromScene;
  return <RequestedTensor key={JSON.stringify(tensor)} tensor={tensor} meanwhile={fromScene} />;
}
