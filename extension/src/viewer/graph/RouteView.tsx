import { useMemo } from "preact/hooks";
import { flowsAt, type Moment } from "../model/moment.ts";
import { type Route, svgPaths } from "./routes.ts";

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
