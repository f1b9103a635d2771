import type { Phase, Run } from "./scene.ts";

export interface Step {
  phase: Phase;
  op: number;
  pass: number | null;
  /** Its number in its sweep, from 1. A sweep is all forward steps, all tangent steps, or one pass. */
  ordinal: number;
  sweep: { length: number };
  /** The pass of the newest backward step so far, or -1. */
  latestPass: number;
}

export const PHASE_NAMES: Record<Phase, string> = {
  forward: "Forward",
  backward: "Backward",
  tangent: "Tangent",
};

export function expandRuns(runs: Run[]): Step[] {
  const steps: Step[] = [];
  const sweeps = new Map<string, { length: number }>();
  let latestPass = -1;
  for (const [phase, pass, firstOp, count, stride] of runs) {
    const key = phase === "backward" ? `pass ${pass}` : phase;
    const sweep = sweeps.get(key) ?? { length: 0 };
    sweeps.set(key, sweep);
    if (phase === "backward") latestPass = pass ?? latestPass;
    for (let i = 0; i < count; i++) {
      steps.push({ phase, pass, op: firstOp + i * stride, ordinal: ++sweep.length, sweep, latestPass });
    }
  }
  return steps;
}

/** The caption after its first word: "5 of 7 · tanh". */
export function describeStep(step: Step, opName: string, passes: number): string {
  const which = step.phase === "backward" && passes > 1 ? ` · pass ${(step.pass ?? 0) + 1} of ${passes}` : "";
  return `${step.ordinal} of ${step.sweep.length} · ${opName}${which}`;
}
