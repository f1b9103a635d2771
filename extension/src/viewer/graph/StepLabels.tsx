import { nonfiniteLabel, previewText } from "../model/format.ts";
import { flowsAt } from "../model/moment.ts";
import { useViewer } from "../state.ts";
import { thumbnail } from "../tensor/heat.ts";
import { placeLabels } from "./placeLabels.ts";
import { type Point, type Route, rise, svgPaths } from "./routes.ts";
import { Sum, sumAt } from "./Sum.tsx";
import { textWidth } from "./text.ts";

/** The contributions that the current backward step sends along these edges, and the sums that they join. */
export function StepLabels({ routes }: { routes: Route[] }) {
  const state = useViewer();
  const sources = new Map(routes.map((route) => [route.source, route]));
  const sums = [...sources.values()].flatMap((route) => sumAt(state, route) ?? []);
  const labels = routes.flatMap((route) => {
    const [flow, ...others] = flowsAt(route.flows, state.moment.value).active;
    if (flow?.glance === undefined || others.length) return [];
    const preview = state.tape.preview(flow.glance);
    const text = previewText(preview, state.precision);
    const width = text ? textWidth(text, "pill") + 10 : 26;
    const { line } = svgPaths(route, true);
    const offset = besideLine(route, width);
    return [{ key: route.key, preview, text, line, width, height: 20, middle: middleOf(line), offset }];
  });
  const cards = [...state.drawing.value.cards.values()];
  const sumOffsets = placeLabels(sums, [], []);
  const placed = sums.map(({ text, width, height, middle }, i) => {
    const { x, y } = sumOffsets[i] as Point;
    return { text, width, height, x: middle.x + x - width / 2, y: middle.y + y - height / 2 };
  });
  const offsets = placeLabels(labels, cards, placed);
  return (
    <g data-phase="backward">
      {labels.map(({ key, preview, text, line, width }, i) => (
        <g
          key={key}
          class="nbt-parcel"
          data-fault={nonfiniteLabel(preview)}
          style={{ offsetPath: `path("${line}")` }}
        >
          <g transform={`translate(${offsets[i]?.x} ${offsets[i]?.y})`}>
            {text ? (
              <>
                <rect x={-width / 2} y={-9.5} width={width} height={19} rx={9.5} />
                <text y={4}>{text}</text>
              </>
            ) : (
              <>
                <rect class="nbt-chip" x={-13} y={-10} width={26} height={20} rx={3} />
                <image
                  href={thumbnail(preview, "gradient")}
                  x={-11}
                  y={-8}
                  width={22}
                  height={16}
                  preserveAspectRatio="none"
                />
              </>
            )}
          </g>
        </g>
      ))}
      {placed.map((sum, i) => (
        <Sum key={i} {...sum} />
      ))}
    </g>
  );
}

function middleOf(line: string): Point {
  const path = document.createElementNS("http://www.w3.org/2000/svg", "path");
  path.setAttribute("d", line);
  return path.getPointAtLength(path.getTotalLength() / 2);
}

/** Moves a contribution's label off its edge, which it could hide. A steep edge is long enough to hold it. */
function besideLine(route: Route, width: number): Point {
  const side = route.lower ? 1 : -1;
  if (route.upward) return { x: side * (width / 2 + 8), y: 0 };
  return { x: -3, y: Math.abs(rise(route)) > 28 ? 0 : side * 15 };
}
