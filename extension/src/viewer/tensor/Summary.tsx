import { formatNumber, toReal } from "../model/format.ts";
import type { Statistics } from "../model/host.ts";
import type { Role } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { cssColour } from "./heat.ts";

/** The histogram and statistics of a whole tensor. */
export function Summary({ statistics, of }: { statistics: Statistics; of: Role }) {
  const { precision } = useViewer();
  const { count, nan, inf, zeros, finite } = statistics;
  const share = (part: number) => `${formatNumber((100 * part) / count, 3)}%`;
  const rows: [name: string, text: string][] = finite
    ? (["min", "max", "mean", "std", "norm"] as const).map((name) => [
        name,
        formatNumber(finite[name], precision),
      ])
    : [];
  rows.push(["zeros", share(zeros)]);
  if (nan) rows.push(["NaN", nan.toLocaleString("en")]);
  if (inf) rows.push(["inf", inf.toLocaleString("en")]);
  return (
    <>
      {finite?.bins && <Histogram {...finite} of={of} />}
      <dl class="nbt-statistics">
        {rows.map(([name, text]) => (
          <div key={name} data-fault={name === "NaN" || name === "inf" ? name : undefined}>
            <dt>{name}</dt>
            <dd>{text}</dd>
          </div>
        ))}
      </dl>
    </>
  );
}

function Histogram({ bins = [], min, max, of }: NonNullable<Statistics["finite"]> & { of: Role }) {
  const tallest = Math.max(...bins);
  const [low, high] = [toReal(min), toReal(max)];
  const edge = (bin: number) => low + ((high - low) * bin) / bins.length;
  return (
    <div class="nbt-histogram" role="img" aria-label="Histogram">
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
