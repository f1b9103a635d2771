import type { Dependencies, Explanation, StepKey } from "./explanation.ts";
import type { Real, Scalar, Scene } from "./scene.ts";

/** Names a value's data, tangent or gradient. With `arrived`, the sum of that many first contributions. */
export type TensorKey =
  | { value: number; of: "data" | "tangent" }
  | { value: number; of: "gradient"; pass: number; arrived?: number };

export interface Statistics {
  count: number;
  nan: number;
  inf: number;
  zeros: number;
  finite?: { min: Real; max: Real; mean: Real; std: Real; norm: Real; bins?: number[] };
}

/** One matrix of a tensor, from `origin` on. A cell is the element of greatest magnitude in its `block`. */
export interface Detail {
  shape: number[];
  index: number[];
  origin: [number, number];
  block: [number, number];
  rows: number;
  columns: number;
  numbers: Scalar[];
  statistics: Statistics;
}

/** What nbtensor/view/requests.py answers. */
export interface Requests {
  scene: { request: { open: string[] }; answer: Scene };
  account: { request: StepKey; answer: Explanation };
  dependencies: { request: { op: number }; answer: Dependencies };
  tensor: {
    request: TensorKey & { index?: number[]; around?: [number, number] };
    answer: Detail | { missing: string } | { sketch: true; statistics: Statistics; why?: string };
  };
}

/** Whatever the viewer is mounted in. A request that fails rejects with a sentence for the user. */
export interface Host {
  request<Kind extends keyof Requests>(
    kind: Kind,
    request: Requests[Kind]["request"],
  ): Promise<Requests[Kind]["answer"]>;
}

export interface Options {
  step: number | null;
  tab: string | null;
  precision: number;
}
