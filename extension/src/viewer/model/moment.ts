/** What the timeline has reached at one position. */

import type { Arrival, Flow, Gradient, Value } from "./scene.ts";
import type { Step } from "./timeline.ts";

export interface Moment {
  position: number;
  /** The step just done. There is none at the start. */
  step: Step | undefined;
}

export interface GradientSoFar {
  gradient: Gradient;
  arrived: Arrival[];
  complete: boolean;
  /** The total, or else the sum so far. There is none while only a seed of unknown size has come. */
  glance: number | undefined;
  /** From an earlier pass, the current one never reaching this value. */
  stale: boolean;
}

export function gradientAt(value: Value, { position, step }: Moment): GradientSoFar | undefined {
  const current = step?.latestPass ?? -1;
  const gradient = value.gradients.findLast(({ first }) => first <= position);
  if (!gradient) return undefined;
  const stale = gradient.pass < current;
  if (stale && value.gradients.some(({ pass }) => pass === current)) return undefined;
  const arrived = gradient.arrivals.filter(({ at }) => at <= position);
  const complete = position >= gradient.last;
  return { gradient, arrived, complete, stale, glance: complete ? gradient.total : arrived.at(-1)?.sum };
}

export function tangentAt(value: Value, { position }: Moment): number | undefined {
  return value.tangent && value.tangent.at <= position ? value.tangent.glance : undefined;
}

/** The flows of the current pass that have begun, and those of them that the current step is making. */
export function flowsAt(flows: Flow[], { position, step }: Moment): { begun: Flow[]; active: Flow[] } {
  const begun = flows.filter(({ pass, first }) => pass === step?.latestPass && first <= position);
  return { begun, active: step?.phase === "backward" ? begun.filter(({ last }) => last >= position) : [] };
}
