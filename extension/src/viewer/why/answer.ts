/** A question about a gradient, and its answer: from nbtensor/jupyter/why.py, or for scalars, pathSum.ts. */

import { toReal } from "../model/format.ts";
import type { Real, Scalar } from "../model/scene.ts";

/** About a module's parameters, else a value, else all parameters. With no pass, about the newest `.grad`. */
export interface Query {
  module?: { path: string; op: number };
  value?: number;
  index?: number[];
  pass?: number;
}

/** The flow from a value, which `maker` made, into the op `user`. It is null if it was not measured. */
export type EdgeFlow = [value: number, maker: number | null, user: number, flow: Real | null];

/** An example, a term of the loss or a path, with its share of the total and its own flows. */
export interface Part {
  name: string;
  share: Real | null;
  flows: EdgeFlow[];
}

export interface Example extends Part {
  /** A PNG or JPEG file in base64. */
  image?: string;
  tokens?: string[];
  label?: string;
  inputs: [name: string, numbers: Scalar[]][];
  /** The result of the op that makes its gradient stand out from the other examples'. */
  through?: string;
}

export interface Term extends Part {
  norm?: Real;
  /** With each term, in order. */
  cosines?: Real[];
}

/** The local derivative of one value by the one before it. It is null where the tape does not tell. */
export interface Slope {
  of: string;
  by: string;
  number: number | null;
}

export interface Path extends Part {
  /** Among scalars, the share is the product of these and the seed. */
  slopes?: Slope[];
  seed?: number;
}

export interface Answer {
  label: string;
  /** The element that is explained. Null for the norm. */
  index: number[] | null;
  passes: number[];
  total: Real;
  flows: EdgeFlow[];
  notes: string[];
  /** The largest, of `exampleCount`. `rest` passes through no example. */
  examples?: Example[];
  exampleCount?: number;
  rest?: Real;
  terms?: Term[];
  termCount?: number;
  paths?: Path[];
  /** Among scalars: how many paths are not listed, and their shares' sum. */
  otherPaths?: { count: number; share: number | null };
}

declare module "../model/host.ts" {
  interface Requests {
    why: { request: Query; answer: Answer };
  }
}

/** For ranking: NaN is the largest, and what is unknown the smallest. */
export function sizeOf(share: Real | null): number {
  const size = share === null ? -1 : Math.abs(toReal(share));
  return Number.isNaN(size) ? Number.POSITIVE_INFINITY : size;
}

export function signOf(share: Real | null): "unknown" | "nonfinite" | "negative" | "positive" {
  if (share === null) return "unknown";
  const number = toReal(share);
  return !Number.isFinite(number) ? "nonfinite" : number < 0 ? "negative" : "positive";
}

/** A number as the kernel would send it. */
export function encoded(number: number): Real {
  return Number.isFinite(number) ? number : String(number).replace("Infinity", "inf");
}

/** Such as "94%". There is none of a total that is 0 or not finite. */
export function percentOf(share: Real | null, total: Real): string | undefined {
  const percent = share === null ? Number.NaN : (100 * toReal(share)) / toReal(total);
  if (!Number.isFinite(percent) || !Number.isFinite(toReal(total))) return undefined;
  return `${Number(percent.toFixed(Math.abs(percent) < 10 ? 1 : 0)) + 0}%`.replace("-", "−");
}
