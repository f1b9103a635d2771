/** Reads the tensors of a bundle from before layouts, which has each matrix by its `index`. */

import { toReal } from "../../viewer/model/format.ts";
import type { Detail, Requests, Use } from "../../viewer/model/host.ts";

type Tensor = Requests["tensor"];
type Matrix = Omit<Detail, "axes" | "layout" | "limit" | "range"> & { index: number[] };

export function fromMatrices(
  { layout, ...key }: Tensor["request"],
  find: (request: object) => unknown,
): Tensor["answer"] | undefined {
  const index = layout === "usual" ? [] : layout.filter((use) => typeof use === "number");
  const found = find({ ...key, index }) as Matrix | undefined;
  if (!found?.index) return found as Tensor["answer"] | undefined;
  const own: Use[] = [...found.index, ...(["rows", "columns"] as const).slice(-found.shape.length)];
  if (layout !== "usual" && String(layout) !== String(own)) return undefined;
  const { min = 0, max = 0 } = found.statistics.finite ?? {};
  const range: Detail["range"] = [toReal(min), toReal(max)];
  return { ...found, axes: own.map(() => null), layout: own, range, limit: Math.max(-range[0], range[1]) };
}
