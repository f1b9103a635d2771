import { textWidth } from "./text.ts";

interface Props {
  kind: "device" | "transfer" | "figure";
  text: string;
  /** Its middle is at `y`. It starts at `x`, or ends there if it is a figure. */
  x: number;
  y: number;
}

/** A few words on a card's edge. */
export function Badge({ kind, text, x, y }: Props) {
  const width = textWidth(text, "small") + 12;
  return (
    <g class="nbt-badge" data-kind={kind} transform={`translate(${kind === "figure" ? x - width : x} ${y})`}>
      <rect y={-8} width={width} height={16} rx={8} />
      <text x={6} y={4}>
        {text}
      </text>
    </g>
  );
}
