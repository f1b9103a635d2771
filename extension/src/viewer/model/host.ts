import type { Dependencies, Explanation, Jacobian, StepKey } from "./explanation.ts";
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

export type Reduction = "norm" | "mean" | "greatest";
/** What is done with an axis. A number slices it there. */
export type Use = number | "rows" | "columns" | "tiles" | "colour" | Reduction;

/** Which picture of a tensor. With `around`, it has the exact elements near that row and column. */
export interface Framing {
  layout: Use[] | "usual";
  around?: [number, number];
  firstTile?: number;
}

/** A number for each token of one example. It is the element at `index`, or `how` over its null axes. */
export interface Text {
  axis: number;
  index: (number | null)[];
  how: Reduction | null;
  tokens: string[];
  numbers: Scalar[];
}

/** PNG or JPEG files in base64, one for each tile. `isUnder` says that the numbers are their derivative. */
export interface Images {
  files: string[];
  black: number;
  white: number;
  isUnder: boolean;
}

/**
 * A tensor in a layout, from `origin` on. A cell is the element of greatest magnitude in its `block`, and
 * in all its colours. Any `cells` are a byte for each, as in a preview.
 */
export interface Detail {
  shape: number[];
  axes: (string | null)[];
  layout: Use[];
  origin: [number, number];
  block: [number, number];
  /** Of one tile. */
  rows: number;
  columns: number;
  /** Tile after tile. Tiles that are scaled down have `cells` instead. */
  numbers?: Scalar[];
  cells?: string;
  /** The magnitude that gets the strongest colour, and the least and greatest number, in any slice. */
  limit: number;
  range: [number, number];
  /** A dead position is zero in the whole tensor. `dead` lists those drawn, and `allDead` counts all. */
  tiles?: { first: number; count: number; dead: number[]; allDead: number };
  image?: Images;
  /** By axis, the labels of the positions that are drawn. */
  labels?: (string[] | null)[];
  /** By axis, the norm at each position, or the greatest of every `step` of them. */
  bars?: ({ step: number; cells: string } | null)[];
  text?: Text;
  ranked?: [position: number, label: string, number: Scalar][];
  /** Every head of attention, small. */
  heads?: { axis: number; columns: number; cells: string };
  /** Of the whole tensor, and of the elements that the layout slices out of it. */
  statistics: Statistics;
  slice?: Statistics;
  /** The index of the first NaN, or else of the element of greatest magnitude. */
  largest?: number[];
  /** Such a tensor can only be sliced along its leading axes. */
  sparse?: boolean;
}

/** What nbtensor/view/requests.py answers. */
export interface Requests {
  scene: { request: { open: string[] }; answer: Scene };
  account: { request: StepKey & { numbers?: boolean }; answer: Explanation };
  jacobian: { request: StepKey & { part: number }; answer: Jacobian };
  dependencies: { request: { op: number }; answer: Dependencies };
  tensor: {
    request: (TensorKey | { value: number; of: "attention" }) & Framing;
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
