import { indexOf } from "../chain/links.ts";
import { formatNumber } from "../model/format.ts";
import type { Need } from "./question.ts";

/** The numbers to work an answer out from. As a hint, it marks those that go into the answer. */
export function Needs({ needs, marksUsed }: { needs: Need[]; marksUsed: boolean }) {
  if (!needs.length) return null;
  return (
    <div class="nbt-quiz-needs">
      {needs.map((need, i) => (
        <NeedTable key={i} need={marksUsed ? need : { ...need, used: [] }} />
      ))}
    </div>
  );
}

/** A column for each position on the last axis, and a row for each index of the others. */
function NeedTable({ need: { label, of, shape, numbers, used, digits } }: { need: Need }) {
  const columns = [...Array(shape.at(-1) ?? 1).keys()];
  const rows = [...Array(numbers.length / columns.length).keys()];
  return (
    <table data-of={of}>
      <caption>{label}</caption>
      <tbody>
        {shape.length > 0 && (
          <tr>
            {shape.length > 1 && <td />}
            {columns.map((column) => (
              <th key={column} scope="col">
                {column}
              </th>
            ))}
          </tr>
        )}
        {rows.map((row) => (
          <tr key={row}>
            {shape.length > 1 && <th scope="row">{indexOf(row, shape.slice(0, -1)).join(", ")}</th>}
            {columns
              .map((column) => row * columns.length + column)
              .map((at) => (
                <td key={at} data-used={used.includes(at)}>
                  {formatNumber(numbers[at] ?? "", digits)}
                </td>
              ))}
          </tr>
        ))}
      </tbody>
    </table>
  );
}
