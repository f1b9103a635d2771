import { formatNumber } from "../model/format.ts";
import type { Detail } from "../model/host.ts";
import type { Role } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { cssColour } from "./heat.ts";

/** The key to a picture's colours. An end that outliers go beyond has ≤ or ≥. */
export function Scale({ detail: { limit, range, image }, of }: { detail: Detail; of: Role }) {
  const { precision } = useViewer();
  const [low, high] = range;
  const text = (number: number) => formatNumber(number, precision);
  const isImage = image && !image.isUnder;
  const [from, to] = isImage ? [image.black, image.white] : [low < 0 && !image ? -limit : 0, limit];
  const colours = isImage
    ? ["#000", "#fff"]
    : [...(from < 0 ? [-1] : []), 0, 1].map((at) => cssColour(at, of));
  const greatest = image?.isUnder ? Math.max(-low, high) : high;
  return (
    <p class="nbt-scale">
      {low < from && !image?.isUnder && "≤ "}
      {text(from)}
      <i style={{ background: `linear-gradient(to right, ${colours.join(", ")})` }} />
      {greatest > to && "≥ "}
      {text(to)}
      {image?.isUnder && " in magnitude"}
    </p>
  );
}
