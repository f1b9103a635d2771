/** What the viewer shows after so many steps. nbtensor/export/moment.py must agree with it. */

import type { Arrival, Flow, Gradient, Preview, Role, Value } from "./scene.ts";
import type { Tape } from "./tape.ts";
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
  /** The total, or else the sum so far. There is none while the seed is all that has arrived. */
  preview: number | undefined;
  /** Whether it is from an earlier pass, since the current one does not reach this value. */
  stale: boolean;
}

/** What a card shows of a value's data, tangent or gradient. */
export interface Reading {
  role: Role;
  /** There is none until the timeline gets there. */
  preview: Preview | undefined;
  partial?: boolean;
  stale?: boolean;
}

const NOT_LOADED: Preview = { missing: "not loaded" };

export function readingAt(value: Value, role: Role, tape: Tape, moment: Moment): Reading {
  const preview = (index: number | undefined) => (index === undefined ? undefined : tape.preview(index));
  if (role === "data")
    return { role, preview: preview(value.at <= moment.position ? value.data : undefined) };
  if (role === "tangent") return { role, preview: preview(tangentAt(value, moment)) };
  if (omittedPassAt(value, moment) !== undefined) return { role, preview: NOT_LOADED };
  const soFar = gradientAt(value, moment);
  return { role, preview: preview(soFar?.preview), partial: soFar && !soFar.complete, stale: soFar?.stale };
}

/** The newest pass so far to reach a value, if the scene lacks it. No older gradient may stand in for it. */
export function omittedPassAt({ gradients, omitted }: Value, { step }: Moment): number | undefined {
  const current = step?.latestPass ?? -1;
  const run = omitted?.findLast(([first]) => first <= current);
  const newest = run && Math.min(run[1], current);
  return gradients.some(({ pass }) => pass > (newest ?? -1) && pass <= current) ? undefined : newest;
}

export function gradientAt(value: Value, moment: Moment): GradientSoFar | undefined {
  if (omittedPassAt(value, moment) !== undefined) return undefined;
  const { position, step } = moment;
  const current = step?.latestPass ?? -1;
  const gradient = value.gradients.findLast(({ first }) => first <= position);
  if (!gradient) return undefined;
  const stale = gradient.pass < current;
  if (stale && value.gradients.some(({ pass }) => pass === current)) return undefined;
  const arrived = gradient.arrivals.filter(({ at }) => at <= position);
  const complete = position >= gradient.last;
  return { gradient, arrived, complete, stale, preview: complete ? gradient.total : arrived.at(-1)?.sum };
}

export function tangentAt(value: Value, { position }: Moment): number | undefined {
  return value.tangent && value.tangent.at <= position ? value.tangent.glance : undefined;
}

/** The flows of the current pass that have begun, and those of them that the current step is making. */
export function flowsAt(flows: Flow[], { position, step }: Moment): { begun: Flow[]; active: Flow[] } {
  const begun = flows.filter(({ pass, first }) => pass === step?.latestPass && first <= position);
  return { begun, active: step?.phase === "backward" ? begun.filter(({ last }) => last >= position) : [] };
}
