import type { ComponentChildren } from "preact";
import { formatNumber, toReal } from "../model/format.ts";
import type { Statistics } from "../model/host.ts";
import type { Role } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { cssColour } from "./heat.ts";

interface Props {
  whole: Statistics;
  slice?: Statistics;
  of: Role;
  /** For the corner of the table. */
  children?: ComponentChildren;
}

const MEASURES = ["min", "max", "mean", "std", "norm"] as const;

/** The statistics of a whole tensor beside those of the slice that is drawn, and the whole's histogram. */
export function Summary({ whole, slice, of, children }: Props) {
  const { precision } = useViewer();
  const columns = Object.entries(slice ? { slice, whole } : { whole });
  const rows: [name: string, text: (of: Statistics) => string][] = MEASURES.map((name) => [
    name,
    ({ finite }) => (finite ? formatNumber(finite[name], precision) : ""),
  ]);
  rows.push(["zeros", ({ zeros, count }) => `${formatNumber((100 * zeros) / count, 3)}%`]);
  if (whole.inf) rows.unshift(["inf", ({ inf }) => inf.toLocaleString("en")]);
  if (whole.nan) rows.unshift(["NaN", ({ nan }) => nan.toLocaleString("en")]);
  return (
    <>
      <table class="nbt-statistics">
        <tbody>
          <tr>
            <td>{children}</td>
            {columns.map(([name]) => (
              <th key={name} scope="col">
                {name}
              </th>
            ))}
          </tr>
          {rows.map(([name, text]) => (
            <tr key={name} data-fault={name === "NaN" || name === "inf" ? name : undefined}>
              <th scope="row">{name}</th>
              {columns.map(([part, statistics]) => (
                <td key={part} data-of={part}>
                  {text(statistics)}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
      {whole.finite?.bins && <Histogram {...whole.finite} of={of} />}
    </>
  );
}

function Histogram({ bins = [], min, max, of }: NonNullable<Statistics["finite"]> & { of: Role }) {
  const tallest = Math.max(...bins);
  const [low, high] = [toReal(min), toReal(max)];
  const edge = (bin: number) => low + ((high - low) * bin) / bins.length;
  return (
    <div class="nbt-histogram" role="img" aria-label="Histogram of the whole tensor">
      {bins.map((count, bin) => (
        <i
          key={bin}
          title={`${count} from ${formatNumber(edge(bin), 3)} to ${formatNumber(edge(bin + 1), 3)}`}
          style={{
            height: count ? `max(1px, ${(100 * count) / tallest}%)` : "0",
            background: cssColour(edge(bin + 0.5) < 0 ? -1 : 1, of, 0.85),
          }}
        />
      ))}
    </div>
  );
}
