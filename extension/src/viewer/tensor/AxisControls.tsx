import { useLayoutEffect, useRef } from "preact/hooks";
import type { Detail, Use } from "../model/host.ts";
import type { Role } from "../model/scene.ts";
import { axisName, REDUCTIONS, withUse } from "./framing.ts";
import { cssColour, decode } from "./heat.ts";

interface Props {
  detail: Detail;
  /** What was asked for. It is ahead of `detail` while an answer is on its way. */
  layout: Use[];
  /** The layout that the tensor came in. */
  usual: Use[];
  of: Role;
  choose: (layout: Use[]) => void;
}

/** A row for each axis: what is done with it, the norm at each of its positions, and its index. */
export function AxisControls({ detail, layout, usual, of, choose }: Props) {
  const axes = layout.flatMap((use, axis) => {
    const size = detail.shape[axis] ?? 1;
    const isFixed = size === 1 ? usual[axis] !== "colour" : detail.sparse && typeof use !== "number";
    return isFixed ? [] : [{ use, axis, size }];
  });
  return (
    <div class="nbt-axes">
      {axes.map(({ use, axis, size }) => {
        const name = axisName(detail, axis);
        const set = (next: Use) => choose(withUse(layout, axis, next));
        const others: Use[] = [
          "rows",
          "columns",
          "tiles",
          ...(size === 1 || size === 3 ? (["colour"] as const) : []),
        ];
        const label = use === detail.layout[axis] && typeof use === "number" && detail.labels?.[axis]?.[0];
        return (
          <div key={axis} class="nbt-axis">
            <span title={name}>{name}</span>
            <select
              aria-label={`Use of ${name}`}
              value={typeof use === "number" ? "slice" : use}
              disabled={detail.sparse}
              onChange={({ currentTarget: { value } }) => set(value === "slice" ? 0 : (value as Use))}
            >
              {["slice", ...others, ...REDUCTIONS].map((option) => (
                <option key={option}>{option}</option>
              ))}
            </select>
            <div class="nbt-bars" title={`The norm at each position of ${name}`}>
              {decode(detail.bars?.[axis]?.cells ?? "").map((level, at) => (
                <i
                  key={at}
                  style={{
                    height: `${100 * (Number.isFinite(level) ? level : 1)}%`,
                    background: cssColour(Number.isFinite(level) ? 1 : level, of, 0.55),
                  }}
                />
              ))}
              {typeof use === "number" && (
                <input
                  type="range"
                  aria-label={name}
                  aria-valuetext={label ? `${use}, ${label}` : undefined}
                  min={0}
                  max={size - 1}
                  value={use}
                  style={{ "--positions": size }}
                  onInput={(event) => set(event.currentTarget.valueAsNumber)}
                />
              )}
            </div>
            {typeof use === "number" ? (
              <IndexField name={name} index={use} size={size} set={set} />
            ) : (
              <code>{size}</code>
            )}
            {label && <q>{label}</q>}
          </div>
        );
      })}
    </div>
  );
}

function IndexField({
  name,
  index,
  size,
  set,
}: {
  name: string;
  index: number;
  size: number;
  set: (index: number) => void;
}) {
  const element = useRef<HTMLInputElement>(null);
  // With `value={index}`, a picture that arrives while the user types would wipe out what was typed.
  useLayoutEffect(() => {
    if (element.current) element.current.valueAsNumber = index;
  }, [index]);
  return (
    <input
      ref={element}
      type="number"
      aria-label={`Index of ${name}`}
      min={-size}
      max={size - 1}
      onChange={({ currentTarget: field }) => {
        const typed = field.valueAsNumber;
        const wanted = Number.isInteger(typed) ? Math.min(typed < 0 ? typed + size : typed, size - 1) : index;
        field.valueAsNumber = Math.max(wanted, 0);
        set(field.valueAsNumber);
      }}
    />
  );
}
