/**
 * A recording as the viewer gets it. nbtensor/view/schema.py declares the same types in Python.
 *
 * A position is a number of steps done, and `at` is the position from which a thing is shown.
 * Saved tapes hold these keys, so none can be renamed: a `glance` is a preview, an `account` an explanation.
 */

import type { Explanation } from "./explanation.ts";

/** NaN, infinities and long integers come as text. */
export type Real = number | boolean | string;
export type Scalar = Real | [Real, Real];
export type Phase = "forward" | "backward" | "tangent";
/** The three tensors that a value can have. */
export type Role = "data" | "gradient" | "tangent";

/** What a card shows of a tensor: its numbers, or a thumbnail. `nan` and `inf` count over all of it. */
export type Preview = { nan?: number; inf?: number } & (
  | { missing: string }
  | { rows: number; columns: number; numbers: Scalar[] }
  | { rows: number; columns: number; cells: string }
);

/** A contribution, or `count` of them from one sealed fold. `glance` and `sum` index `Scene.glances`. */
export interface Arrival {
  at: number;
  from: string;
  count: number;
  glance: number;
  sum: number;
}

/**
 * A value's gradient in one pass, which grows from position `first` and is `total` from `last`.
 * If the pass failed before it was complete, `last` is past the end of the timeline.
 */
export interface Gradient {
  pass: number;
  seeded: boolean;
  first: number;
  last: number;
  total: number;
  arrivals: Arrival[];
}

export interface Value {
  index: number;
  name: string;
  shape: number[];
  dtype: string;
  device: string;
  requiresGrad: boolean;
  kind: "input" | "leaf" | "parameter" | "buffer" | "result";
  /** Counts the states of one tensor, from 1. */
  state: number;
  at: number;
  data: number;
  tangent: { at: number; glance: number } | null;
  gradients: Gradient[];
  /** The runs of passes that reached it too, but for which the scene had no room. */
  omitted?: [first: number, last: number][];
}

export interface Failure {
  at: number;
  error: string;
  shapes: string[];
}

/** An op with what it made, or a tensor from outside the block. */
export interface Node {
  id: string;
  parent: string | null;
  kind: "op" | "leaf" | "parameter";
  op?: number;
  title: string;
  label: string;
  constants: string;
  /** An op with all its arguments, such as "sub(y, 1)". */
  call?: string;
  at: number;
  values: number[];
  /** How many outputs it has, of which `values` are the first. */
  outputs: number;
  /** How many of its inputs the scene had no room for. */
  undrawn?: number;
  /** The path of the module that ran it, unless that is the box around it. */
  path?: string;
  /** Such as "cpu → cuda:0", if it moved a tensor. */
  transfer?: string;
  failure?: Failure;
}

/** The ops from `first` to `last`. The scene holds nothing from inside a sealed fold but its result. */
export interface Fold {
  id: string;
  parent: string | null;
  kind:
    | "module"
    | "optimizer"
    | "derivative"
    | "recompute"
    | "function"
    | "helper"
    | "repeat"
    | "turn"
    | "range";
  title: string;
  type: string;
  first: number;
  last: number;
  at: number;
  values: number[];
  sealed: boolean;
  /** How many turns a repeat has. A turn is one iteration of a loop, or one of several like layers. */
  count?: number;
  /** Which turn of its parent this is, from 1. A range of turns has its first. */
  turn?: number;
  /** The whole path of its module. */
  path?: string;
  transfer?: string;
  failure?: Failure;
}

/** A pass going back along an edge, with a preview if it carried exactly one contribution. */
export interface Flow {
  pass: number;
  first: number;
  last: number;
  glance?: number;
}

/** Its ends are nodes or sealed folds. */
export interface Edge {
  source: string;
  target: string;
  at: number;
  /** Whether a gradient can go along it. */
  carries: boolean;
  flows: Flow[];
}

/** A line from 1, and a column in code points from 0. */
export type Place = [line: number, column: number];

export interface Span {
  excerpt: number;
  start: Place;
  end: Place;
}

/** What all the ops that one expression ran have in common. */
export interface Site {
  name: string;
  expression: string;
  span: Span | null;
  /** In a library: its function, and the index in `Scene.calls` of the call that led there. */
  function?: string;
  caller?: number;
}

/** A call on the way from the user's code to an op in a library. The user's own has no `caller`. */
export interface Call {
  function: string;
  span: Span | null;
  caller?: number;
}

/** Lines that follow each other. A file's excerpts are in order, and what lies between them was left out. */
export interface Excerpt {
  file: string;
  first: number;
  lines: string[];
}

export type Run = [phase: Phase, pass: number | null, firstOp: number, count: number, stride: number];

/** LZ77. Each entry says: go `back` items back, copy `count` items from there, then add `next`. */
export type Packed<Item> = [back: number, count: number, next: Item][];

export interface Scene {
  /** On a long tape, this stands for `runs` and `opSites` until `Tape` unpacks it. */
  packed?: { runs: Packed<Run>; opSites: Packed<number> };
  /** Whether ops' times were measured. */
  timed: boolean;
  /** Whether it was traced, and has no numbers. */
  shapesOnly: boolean;
  devices: string[];
  runs: Run[];
  passes: number;
  nodes: Node[];
  folds: Fold[];
  edges: Edge[];
  /** The folds that are open to begin with. */
  open: string[];
  values: Record<string, Value>;
  glances: Preview[];
  /** A small tape's explanations, by `explanationKey`. Any others come on request. */
  accounts: Record<string, Explanation>;
  sites: Site[];
  calls?: Call[];
  /** The site of each op. */
  opSites: number[];
  excerpts: Excerpt[];
  errors: string[];
  notes: string[];
}
