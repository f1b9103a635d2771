import { textWidth } from "../graph/text.ts";
import type { Tape } from "../model/tape.ts";
import { describeStep, PHASE_NAMES } from "../model/timeline.ts";
import type { ViewerState } from "../state.ts";

const SO_FAR = " so far";

/** In a live session, a pass's total is the planned one. The forward total is unknown, so it is "so far". */
export function captionOf({ tape, moment, end, program }: ViewerState): [phase: string, rest: string] {
  const { step } = moment.value;
  if (!step) return ["Start", `· ${end ? "inputs" : program.isLive ? "nothing has run" : "no ops"}`];
  const [phase, { name }] = [PHASE_NAMES[step.phase], tape.site(step.op)];
  if (program.isLive && step.phase === "forward") {
    return [phase, `${step.ordinal} of ${step.sweep.length}${SO_FAR} · ${name}`];
  }
  const planned = step.phase === "backward" ? program.report.value?.planned[step.pass ?? -1] : undefined;
  const sweep = { length: Math.max(step.sweep.length, planned ?? 0) };
  return [phase, describeStep({ ...step, sweep }, name, tape.scene.passes)];
}

/** A width that any of a tape's captions fits in. */
export function longestCaption({ scene }: Tape): number {
  const digits = (count: number) => "0".repeat(String(count).length);
  const ops = digits(scene.opSites.length);
  const passes = scene.passes > 1 ? ` · pass ${digits(scene.passes)} of ${digits(scene.passes)}` : "";
  const names = new Set(["inputs", ...scene.sites.map(({ name }) => name)]);
  const count = `${ops} of ${ops}${scene.session ? SO_FAR : ""}`;
  return Math.max(...[...names].map((name) => textWidth(`Backward ${count} · ${name}${passes}`, "caption")));
}
