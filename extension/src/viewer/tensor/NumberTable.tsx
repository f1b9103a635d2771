import { formatNumber } from "../model/format.ts";
import type { Role, Scalar } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { cssColour, normalise } from "./heat.ts";

/** Faint enough that the digits on it keep their contrast in both themes. */
const TINT = 0.35;

export function NumberTable({
  numbers,
  rows,
  columns,
  of,
}: {
  numbers: Scalar[];
  rows: number;
  columns: number;
  of: Role;
}) {
  const { precision } = useViewer();
  const cells = normalise(numbers).levels.map((level, i) => ({
    i,
    text: formatNumber(numbers[i] ?? "", precision),
    finite: Number.isFinite(level),
    colour: cssColour(level, of, TINT),
  }));
  return (
    <table class="nbt-numbers" data-wraps={rows === 1}>
      <tbody>
        {Array.from({ length: rows }, (_, row) => row * columns).map((first) => (
          <tr key={first}>
            {cells.slice(first, first + columns).map(({ i, text, finite, colour }) => (
              <td key={i} data-finite={finite} style={finite ? { background: colour } : undefined}>
                {text}
              </td>
            ))}
          </tr>
        ))}
      </tbody>
    </table>
  );
}
