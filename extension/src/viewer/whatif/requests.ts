/** What nbtensor/jupyter/what_if.py answers. After a change, all of a view's requests are about its copy. */

import type { StepKey } from "../model/explanation.ts";
import type { Requests } from "../model/host.ts";
import type { Real, Scene } from "../model/scene.ts";

/** The scalar that the newest backward pass began at, and its derivative by each scalar leaf. */
export interface LossAndSlopes {
  output: string | null;
  loss: Real | null;
  slopes: Record<string, Real>;
}

/** New numbers, by the index of their value and then of their element. */
export type Changes = Record<number, Record<number, number>>;
/** There is no output where a branch would flip, or it is not finite. */
export type Sample = [input: number, output: number | null];

/** Which scene to answer with, and the steps whose explanations it should hold, by their keys. */
export interface SceneQuery {
  scene: Requests["scene"]["request"];
  steps: Record<string, StepKey>;
}

/** One element of a value, or with no index, the sum of them all. */
export interface PassStart {
  value: number;
  index?: number[];
}

export interface WhatIfAnswer {
  scene: Scene;
  changed: number[];
  standing: LossAndSlopes;
}

declare module "../model/host.ts" {
  interface Requests {
    change: { request: SceneQuery & { changes: Changes }; answer: WhatIfAnswer };
    descend: { request: SceneQuery & { rate: number }; answer: WhatIfAnswer & { before: Real | null } };
    differentiate: {
      request: SceneQuery["scene"] & PassStart;
      answer: { scene: Scene; start: string; changed: number[] };
    };
    reset: Requests["scene"];
    sweep: {
      request: { value: number; range: [number, number]; asked: boolean };
      answer: { points: Sample[]; standing: LossAndSlopes } | { withheld: true };
    };
  }
}

declare module "../model/scene.ts" {
  interface Scene {
    /** The values that the program starts from, in the order of their first use. */
    changeable: number[];
    /** Why the tape cannot be replayed on other numbers, if it cannot. */
    noReplay: string | null;
    /** How many runs of the same function came before the one that it shows. */
    rerun?: number;
  }
}
