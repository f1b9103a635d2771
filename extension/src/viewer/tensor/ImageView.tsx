import { useMemo } from "preact/hooks";
import type { Role } from "../model/scene.ts";
import { heatImage, imageSource } from "./heat.ts";

interface Props {
  /** A PNG or JPEG file in base64. */
  file: string;
  /** Cells from -1 to 1 that cover the image. Their magnitudes are drawn over it, and it turns grey. */
  overlay?: { levels: number[]; columns: number; of: Role };
}

/** An image as itself. It fills the box that it is put in. */
export function ImageView({ file, overlay }: Props) {
  const { levels, columns = 1, of = "gradient" } = overlay ?? {};
  const heat = useMemo(() => levels && heatImage(levels.map(Math.abs), columns, of), [levels, columns, of]);
  return (
    <span class="nbt-image" data-overlaid={heat !== undefined}>
      <img alt="As pixels" src={imageSource(file)} draggable={false} />
      {heat && <img alt={`Its ${of}`} src={heat} draggable={false} />}
    </span>
  );
}
