/** What the Chain rule tab says of one step, from nbtensor/view/explanations.py. */

import type { Phase, Preview } from "./scene.ts";

/** LaTeX in which `\upstream{…}` and `\local{…}` mark the parts to colour. `numbers` continues `rule`. */
export interface Formula {
  rule: string;
  numbers: string;
  where: string[];
}

export interface Panel {
  label: string;
  of: "data" | "gradient" | "tangent";
  shape: number[] | null;
  glance: Preview;
  /** What is drawn of a large tensor. Without it, cell i of the preview is element i. */
  part?: string;
  /** With `part`: a cell is the largest of so many rows and columns of the first matrix. */
  block?: [number, number];
  /** The op's input or result, if each element here belongs to the same element of that. */
  value?: number;
}

/** Panels, with a sign such as "@" or "=" between each two. It is empty for scalars. */
export type Row = (Panel | string)[];

/** One argument's term, or the sum for a value used several times. Going forward, it is the `call`. */
export interface Part extends Partial<Formula> {
  title?: string;
  /** The value whose gradient this is. */
  value?: number;
  call?: string;
  text?: string;
  picture: Row;
  /** Whether it is small enough to ask for its `Jacobian`. */
  hasJacobian?: boolean;
}

/** A term as a product with its Jacobian, and the sum of products for each element that it passes on. */
export type Jacobian =
  { rule: string; picture: Row; text: string; elements: Formula[] } | { missing: string };

export interface Explanation {
  parts: Part[];
  /** Going forward: the rules that a backward pass will use here. */
  ahead?: Formula[];
  note?: string;
  saved?: string;
  latex?: string;
}

export interface StepKey {
  phase: Phase;
  op: number;
  pass: number | null;
}

/** The key of a step in `Scene.accounts`. */
export function explanationKey({ phase, op, pass }: StepKey): string {
  return `${phase}${phase === "backward" ? pass : ""} ${op}`;
}

/** By input value, then by element of the op's first result: the input's elements that it depends on. */
export type Dependencies = Record<string, number[][]>;
