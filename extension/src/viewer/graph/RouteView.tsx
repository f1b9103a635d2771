import { useMemo } from "preact/hooks";
import { nonfiniteLabel, previewText } from "../model/format.ts";
import { flowsAt, type Moment } from "../model/moment.ts";
import { useViewer } from "../state.ts";
import { thumbnail } from "../tensor/heat.ts";
import { type Route, rise, svgPaths } from "./routes.ts";
import { textWidth } from "./text.ts";

interface Props {
  route: Route;
  moment: Moment;
  intoCurrent: boolean;
  dim: boolean;
}

/** An edge. It points back at its source once a gradient has gone along it. */
export function RouteView({ route, moment, intoCurrent, dim }: Props) {
  const { begun, active } = flowsAt(route.flows, moment);
  const phase = moment.step?.phase;
  const isActive =
    intoCurrent && (phase === "backward" ? active.length > 0 : phase === "forward" || route.carries);
  const reversed = begun.length > 0 && !(isActive && phase !== "backward");
  const activePhase = isActive ? phase : undefined;
  return useMemo(() => {
    const { line, head } = svgPaths(route, reversed);
    return (
      <g
        class="nbt-edge"
        data-carries={route.carries}
        data-reversed={reversed}
        data-phase={activePhase}
        data-dim={dim}
      >
        {!route.carries && <title>No gradient goes along this edge</title>}
        <path class="nbt-line" d={line} />
        <path class="nbt-head" d={head} />
      </g>
    );
  }, [route, reversed, activePhase, dim]);
}

/** The contribution that the current step sends back along an edge. */
export function Contribution({ route }: { route: Route }) {
  const state = useViewer();
  const [flow, ...others] = flowsAt(route.flows, state.moment.value).active;
  if (flow?.glance === undefined || others.length) return null;
  const preview = state.tape.preview(flow.glance);
  const text = previewText(preview, state.precision);
  const width = text ? textWidth(text, "pill") + 10 : 26;

  return (
    <g
      class="nbt-parcel"
      data-fault={nonfiniteLabel(preview)}
      style={{ offsetPath: `path("${svgPaths(route, true).line}")` }}
    >
      <g transform={`translate(${besideLine(route, width)})`}>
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
  );
}

/** Moves a contribution's label off its edge, which it could hide. A steep edge is long enough to hold it. */
function besideLine(route: Route, width: number): string {
  const side = route.lower ? 1 : -1;
  if (route.upward) return `${side * (width / 2 + 8)} 0`;
  return `-3 ${Math.abs(rise(route)) > 28 ? 0 : side * 15}`;
}
