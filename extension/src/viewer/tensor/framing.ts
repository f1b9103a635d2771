/** Changes to which picture of a tensor is shown, and words for what is in it. */

import { formatSpan } from "../model/format.ts";
import type { Detail, Framing, Reduction, Use } from "../model/host.ts";

export const REDUCTIONS: Reduction[] = ["norm", "mean", "greatest"];
export const isReduction = (use: Use | undefined): use is Reduction => REDUCTIONS.includes(use as Reduction);

/** A tile, counted from the first that is drawn, and a row and column of its cells. */
export type Cell = [tile: number, row: number, column: number];

/** An axis that had this place takes the one given up. All reduced axes are reduced in the same way. */
export function withUse(layout: Use[], axis: number, use: Use): Use[] {
  const old = layout[axis];
  const vacated = old === "rows" || old === "columns" || old === "tiles" ? old : 0;
  return layout.map((other, at) => {
    if (at === axis) return use;
    if (isReduction(use)) return isReduction(other) ? use : other;
    return typeof use === "string" && other === use ? vacated : other;
  });
}

/** The exact elements around the one at this index, and the row and column that it is at. */
export function framingOf({ layout, shape }: Detail, index: number[]): Framing & { at: [number, number] } {
  const along = (use: Use) => index[layout.indexOf(use)] ?? 0;
  const at: [number, number] = [along("rows"), along("columns")];
  const size = (use: Use) => shape[layout.indexOf(use)] ?? 1;
  return {
    layout: layout.map((use, axis) => (use === "rows" || use === "columns" ? use : (index[axis] ?? 0))),
    // These are `MAX_CELLS` of nbtensor/view/detail.py.
    around: size("rows") > 64 || size("columns") > 96 ? at : undefined,
    at,
  };
}

/** The index of the element in a cell. A cell that stands for several elements has none. */
export function elementAt({ layout, shape, origin, block, tiles }: Detail, [, row, column]: Cell) {
  if (tiles || block[0] * block[1] > 1) return undefined;
  const index = layout.map((use, axis) => {
    if (use === "rows") return origin[0] + row;
    if (use === "columns") return origin[1] + column;
    if (typeof use === "number") return use;
    return shape[axis] === 1 ? 0 : Number.NaN;
  });
  return index.some(Number.isNaN) ? undefined : index;
}

/** The cell that shows the element at this index, if one does. It may lie outside the part that is drawn. */
export function cellOf(detail: Detail, index: number[]): Cell | undefined {
  const { layout, origin } = detail;
  const along = (use: Use) => index[layout.indexOf(use)] ?? 0;
  const cell: Cell = [0, along("rows") - origin[0], along("columns") - origin[1]];
  return String(elementAt(detail, cell)) === String(index) ? cell : undefined;
}

export function axisName({ axes }: Pick<Detail, "axes">, axis: number): string {
  const name = axes[axis];
  if (!name) return `axis ${axis}`;
  return axes.indexOf(name) === axes.lastIndexOf(name) ? name : `${name} (${axis})`;
}

/** Tokenizers mark a leading space with Ġ or ▁, and a line's end with Ċ. */
export function tokenText(token: string): string {
  return token.replace(/[Ġ▁]/g, " ").replace(/[Ċ\n]/g, "↵");
}

/** The labels of the rows, columns or tiles that are drawn. */
export function labelsOf({ labels, layout }: Detail, use: Use): string[] | undefined {
  return labels?.[layout.indexOf(use)]?.map((label) => tokenText(label).trim() || label);
}

/** The elements that a cell stands for, as in "[batch 0, token 3 “cat”, feature 8:16]". */
export function describeCell(detail: Detail, [tile, row, column]: Cell): string {
  const { shape, axes, layout, origin, block, tiles } = detail;
  const parts = layout.flatMap((use, axis) => {
    const side = use === "rows" ? 0 : use === "columns" ? 1 : undefined;
    const nth = side === undefined ? (use === "tiles" ? tile : 0) : side ? column : row;
    const size = shape[axis] ?? 1;
    if (size === 1 && axes[axis]) return [];
    let index = use === "tiles" ? `${(tiles?.first ?? 0) + tile}` : typeof use === "number" ? `${use}` : ":";
    if (side !== undefined) index = formatSpan(origin[side] + nth * block[side], block[side], size);
    const label = detail.labels?.[axis]?.[nth];
    return [axes[axis], index, label && `“${tokenText(label).trim()}”`].filter(Boolean).join(" ");
  });
  return `[${parts.join(", ")}]`;
}

/** The slice and the reduction, in words. Empty for a picture of every element. */
export function describeLayout(detail: Detail): string {
  const { layout, shape } = detail;
  const long = layout.flatMap((use, axis) =>
    shape[axis] === 1 ? [] : [{ use, name: axisName(detail, axis) }],
  );
  const reduced = long.filter(({ use }) => isReduction(use));
  const parts = long.flatMap(({ use, name }) => (typeof use === "number" ? [`${name} = ${use}`] : []));
  if (reduced[0]) parts.push(`${reduced[0].use} over ${reduced.map(({ name }) => name).join(", ")}`);
  return parts.join(", ");
}
