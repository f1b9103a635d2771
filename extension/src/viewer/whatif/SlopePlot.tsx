import { useEffect, useRef, useState } from "preact/hooks";
import { formatNumber, toReal } from "../model/format.ts";
import type { Requests } from "../model/host.ts";
import type { Value } from "../model/scene.ts";
import { messageOf, useViewer } from "../state.ts";
import { axis, pathThrough } from "./axes.ts";
import { followDrag } from "./drag.ts";
import { experiments } from "./experiment.ts";
import { afterDrag } from "./leaves.ts";
import type { LossAndSlopes, Sample } from "./requests.ts";

type Range = [number, number];
type Swept = { key: string; answer?: Requests["sweep"]["answer"]; error?: string };

const [WIDTH, HEIGHT] = [300, 146];
const [LEFT, RIGHT, TOP, BOTTOM] = [46, WIDTH - 8, 8, HEIGHT - 20];
const DEBOUNCE_MS = 150;

/** The output against one scalar leaf, with the tangent that the leaf's gradient gives. */
export function SlopePlot({ leaf, number }: { leaf: Value; number: number }) {
  const { host } = useViewer();
  const experiment = experiments.use();
  const [asked, setAsked] = useState(false);
  const [swept, setSwept] = useState<Swept>();
  const range = useRange(Number.isFinite(number) ? number : 0, experiment.scaleOf(leaf));
  // The curve depends on every leaf but this one.
  const { all, byValue } = experiment.revisions.value;
  const key = `${range} ${all - (byValue[leaf.index] ?? 0)} ${asked}`;

  useEffect(() => {
    let wanted = true;
    const timer = setTimeout(async () => {
      const outcome = await host.request("sweep", { value: leaf.index, range, asked }).then(
        (answer) => ({ answer }),
        (error) => ({ error: messageOf(error) }),
      );
      if (wanted) setSwept({ key, ...outcome });
    }, DEBOUNCE_MS);
    return () => {
      wanted = false;
      clearTimeout(timer);
    };
  }, [key]);

  if (swept?.error) return <p class="nbt-hint">{swept.error}</p>;
  if (!swept?.answer) return <p class="nbt-hint nbt-waiting">Working it out…</p>;
  if ("withheld" in swept.answer) {
    return (
      <p class="nbt-hint">
        <button type="button" class="nbt-link" onClick={() => setAsked(true)}>
          Plot the output against {leaf.name}
        </button>
        . That replays the whole tape several times, with any custom functions on it.
      </p>
    );
  }
  const { points } = swept.answer;
  const standing = experiment.lossAndSlopes.value ?? swept.answer.standing;
  if (!standing.output) {
    return <p class="nbt-hint">To see a slope, end with a backward pass from one scalar.</p>;
  }
  return <Plot {...{ leaf, number, range, points, standing }} stale={swept.key !== key} />;
}

/** The plot's x range. It changes only when the number leaves it, or when it is far too wide for `scale`. */
function useRange(number: number, scale: number): Range {
  const range = useRef<Range | undefined>(undefined);
  const [low, high] = range.current ?? [number, number];
  if (!range.current || number < low || number > high || high - low > 10 * scale) {
    const middle = Math.round(number / scale) * scale;
    range.current = [middle - 2 * scale, middle + 2 * scale];
  }
  return range.current;
}

interface Props {
  leaf: Value;
  number: number;
  range: Range;
  points: Sample[];
  standing: LossAndSlopes;
  stale: boolean;
}

function Plot({ leaf, number, range, points, standing, stale }: Props) {
  const { precision } = useViewer();
  const experiment = experiments.use();
  const [loss, slope] = [standing.loss, standing.slopes[leaf.index]];
  const [y, rise] = [toReal(loss ?? "NaN"), toReal(slope ?? "NaN")];
  const curve = points
    .filter(([x]) => x >= range[0] && x <= range[1])
    .map(([x, y]): [number, number] => [x, y ?? Number.NaN]);
  const across = axis(range, [LEFT, RIGHT]);
  const up = axis([y, ...curve.map(([, y]) => y)], [BOTTOM - 18, TOP + 10]);
  const place = ([x, y]: [number, number]): [number, number] => [across.at(x), up.at(y)];
  const [cx, cy] = place([number, y]);
  // The tangent's ends, cut to the frame.
  const reach = (x: number) => {
    const edge = up.read(rise * (x - number) > 0 ? TOP : BOTTOM);
    const run = Math.sign(x - number) * Math.min(Math.abs(x - number), Math.abs((edge - y) / rise));
    return place([number + run, y + rise * run]);
  };
  const text = (number: number) => formatNumber(number, precision);

  function press(event: PointerEvent) {
    const frame = (event.currentTarget as SVGSVGElement).getScreenCTM()?.inverse();
    const scale = experiment.scaleOf(leaf);
    const go = (pixels: number) => {
      const { x } = new DOMPoint(event.clientX + pixels, 0).matrixTransform(frame);
      experiment.set(leaf, 0, afterDrag(leaf, across.read(Math.max(LEFT, Math.min(x, RIGHT))), 0, scale));
    };
    if (event.button) return;
    go(0);
    followDrag(event, go);
  }

  return (
    <figure class="nbt-slope">
      <svg
        role="img"
        aria-label={`${standing.output} against ${leaf.name}`}
        viewBox={`0 0 ${WIDTH} ${HEIGHT}`}
        onPointerDown={press}
      >
        <path class="nbt-axes" d={`M${LEFT},${TOP}V${BOTTOM}H${RIGHT}`} />
        {[up.low, up.high].map((tick) => (
          <text key={tick} x={LEFT - 5} y={up.at(tick) + 4} text-anchor="end">
            {formatNumber(tick, 2)}
          </text>
        ))}
        <text x={LEFT} y={HEIGHT - 5}>
          {text(range[0])}
        </text>
        <text x={(LEFT + RIGHT) / 2} y={HEIGHT - 5} text-anchor="middle" class="nbt-name">
          {leaf.name}
        </text>
        <text x={RIGHT} y={HEIGHT - 5} text-anchor="end">
          {text(range[1])}
        </text>
        <path class="nbt-curve" data-stale={stale} d={pathThrough(curve.map(place))} />
        <path class="nbt-tangent" d={pathThrough(range.map(reach))} />
        {Number.isFinite(cx + cy) && <circle cx={cx} cy={cy} r={4} />}
      </svg>
      <figcaption>
        <span data-role="data">{`${standing.output} = ${formatNumber(loss ?? "?", precision)}`}</span>
        {slope === undefined ? (
          <span>
            {leaf.gradients.length ? "no slope from the last pass" : `no gradient reaches ${leaf.name}`}
          </span>
        ) : (
          <span data-role="gradient">{`slope = ${formatNumber(slope, precision)}`}</span>
        )}
      </figcaption>
    </figure>
  );
}
