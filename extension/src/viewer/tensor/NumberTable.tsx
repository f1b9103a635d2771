import { formatNumber } from "../model/format.ts";
import type { Role, Scalar } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { cssColour, normalise } from "./heat.ts";

/** Faint enough that the digits on it keep their contrast in both themes. */
const TINT = 0.35;
/** A longer vector goes on in another row. */
const MAX_ACROSS = 6;

/** The rows or the columns of a table. */
interface Side {
  name?: string | null;
  labels?: string[];
}

interface Props {
  numbers: Scalar[];
  columns: number;
  of: Role;
  /** A vector has no `down`. */
  down?: Side;
  across: Side;
  limit?: number;
  /** The row and column to point out. */
  marked?: (number | undefined)[];
  pick?: (row: number, column: number) => void;
}

export function NumberTable({ numbers, columns, of, down, across, limit, marked, pick }: Props) {
  const { precision } = useViewer();
  const levels = normalise(numbers, limit);
  const runs = (length: number, step: number) =>
    Array.from({ length: Math.ceil(length / step) }, (_, run) =>
      Array.from({ length: Math.min(step, length - run * step) }, (_, i) => run * step + i),
    );
  const corner =
    [down?.name, across.name].some(Boolean) &&
    [down, across].filter(Boolean).map((side) => side?.name ?? "?");
  return (
    <table class="nbt-numbers" data-picks={pick !== undefined}>
      {runs(columns, numbers.length === columns ? MAX_ACROSS : columns).map((run, part) => (
        <tbody key={part}>
          <tr>
            <td class="nbt-corner">{!part && corner && corner.join(" \\ ")}</td>
            {run.map((column) => (
              <th key={column} scope="col">
                {across.labels?.[column] || column}
              </th>
            ))}
          </tr>
          {runs(numbers.length, columns).map((cells, row) => (
            <tr key={row}>
              {down ? <th scope="row">{down.labels?.[row] || row}</th> : <td />}
              {run.map((column) => {
                const at = cells[column] ?? 0;
                const level = levels[at] ?? 0;
                return (
                  // biome-ignore lint/a11y/useKeyWithClickEvents: an index can be typed instead
                  <td
                    key={column}
                    onClick={() => pick?.(row, column)}
                    data-finite={Number.isFinite(level)}
                    data-marked={row === marked?.[0] && column === marked[1]}
                    style={Number.isFinite(level) ? { background: cssColour(level, of, TINT) } : undefined}
                  >
                    {formatNumber(numbers[at] ?? "", precision)}
                  </td>
                );
              })}
            </tr>
          ))}
        </tbody>
      ))}
    </table>
  );
}
