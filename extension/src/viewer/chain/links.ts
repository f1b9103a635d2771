/** Which elements of a picture's other panels belong with the one under the pointer. */

import type { Dependencies, Panel, Row } from "../model/explanation.ts";

/** An element, by its panel's place in the row and its own place in the flattened tensor. */
export interface Pointed {
  at: number;
  element: number;
}

const size = (shape: number[]) => shape.reduce((product, length) => product * length, 1);
const count = (length: number) => Array.from({ length }, (_, i) => i);

export function indexOf(element: number, shape: number[]): number[] {
  return shape.map((length, axis) => Math.floor(element / size(shape.slice(axis + 1))) % length);
}

/** The shape of a panel that draws every element. */
function wholeShape(item: Panel | string | undefined): number[] | undefined {
  return typeof item === "object" && !item.part ? (item.shape ?? undefined) : undefined;
}

export function linked(row: Row, pointed: Pointed, at: number, dependencies?: Dependencies): number[] {
  if (at === pointed.at) return [pointed.element];
  if (!wholeShape(row[at]) || !wholeShape(row[pointed.at])) return [];
  return (
    inProduct(row, pointed, at) ?? byPosition(row, pointed, at) ?? byOp(row, pointed, at, dependencies) ?? []
  );
}

/** In A @ B = C, an element of C is made of a row of A and a column of B. */
function inProduct(row: Row, { at: from, element }: Pointed, at: number): number[] | undefined {
  const [left, right, product] = [from - 4, from - 2, from].map((place) => wholeShape(row[place]));
  if (row[from - 3] !== "@" || row[from - 1] !== "=" || !left || !right || !product) return undefined;
  const [inner = 1, columns = 1] = right;
  if (right.length !== 2 || (size(left) / inner) * columns !== size(product)) return undefined;
  if (at === from - 4) return count(inner).map((k) => Math.floor(element / columns) * inner + k);
  return at === from - 2 ? count(inner).map((k) => k * columns + (element % columns)) : undefined;
}

/** Between elementwise signs, and across a sum that undoes broadcasting, elements line up by position. */
function byPosition(row: Row, { at: from, element }: Pointed, at: number): number[] | undefined {
  const signs = row.filter((item) => typeof item === "string");
  const [own, other] = [wholeShape(row[from]), wholeShape(row[at])];
  if (!own || !other || !signs.every((sign) => /^[⊙·+=Σ]/.test(sign))) return undefined;
  // A Σ at the start of a row belongs to the op's rule, not to broadcasting, so positions may not line up.
  if (typeof row[0] === "string") return undefined;
  const index = indexOf(element, own);
  const matches = (candidate: number) =>
    indexOf(candidate, other).every((position, axis) => {
      const aligned = axis + own.length - other.length;
      return other[axis] === 1 || (own[aligned] ?? 1) === 1 || index[aligned] === position;
    });
  return count(size(other)).filter(matches);
}

function byOp(row: Row, { at: from, element }: Pointed, at: number, dependencies: Dependencies = {}) {
  const [own, other] = [row[from], row[at]].map((item) =>
    typeof item === "object" ? item.value : undefined,
  );
  if (own === undefined || other === undefined) return undefined;
  const isResult = (value: number) => value === resultOf(row);
  if (isResult(own)) return dependencies[other]?.[element];
  if (!isResult(other)) return undefined;
  return dependencies[own]?.flatMap((sources, made) => (sources.includes(element) ? [made] : []));
}

/** Values are numbered as they are made, so the op's result has the highest number. */
function resultOf(row: Row): number {
  return Math.max(...row.map((item) => (typeof item === "object" ? (item.value ?? -1) : -1)));
}
