import type { Preview, Real, Scalar } from "./scene.ts";

export function formatNumber(number: Scalar, precision: number): string {
  if (!Array.isArray(number)) return formatReal(number, precision);
  const [real, imaginary] = number.map((part) => formatReal(part, precision));
  return `${real}${imaginary?.startsWith("-") ? "" : "+"}${imaginary}j`;
}

function formatReal(number: Real, precision: number): string {
  if (typeof number === "string") return number;
  if (typeof number === "boolean") return number ? "True" : "False";
  const size = Math.abs(number);
  if (size === 0) return "0";
  if (size < 1e-4 || size >= 10 ** Math.max(precision, 6)) {
    const [digits, exponent] = number.toExponential(precision - 1).split("e");
    return `${Number(digits)}e${Number(exponent)}`;
  }
  // 1234 to three digits would be 1230, which reads as exact.
  return size >= 10 ** precision ? number.toFixed(0) : String(Number(number.toPrecision(precision)));
}

/** The number that a heat map colours: a complex one's magnitude. */
export function toReal(number: Scalar): number {
  if (Array.isArray(number)) return Math.hypot(toReal(number[0]), toReal(number[1]));
  return typeof number === "string" ? Number(number.replace("inf", "Infinity")) : Number(number);
}

/** A preview as a few characters, unless it needs a picture. */
export function previewText(preview: Preview, precision: number): string | undefined {
  if ("missing" in preview) return preview.missing;
  const only = "numbers" in preview && preview.numbers.length === 1 ? preview.numbers[0] : undefined;
  return only === undefined ? undefined : formatNumber(only, precision);
}

export function nonfiniteLabel(preview: Preview | undefined): "NaN" | "inf" | undefined {
  return preview?.nan ? "NaN" : preview?.inf ? "inf" : undefined;
}

/** "1.6 − 0.564" rather than "1.6 + -0.564". */
export function formatSum(terms: string[]): string {
  const isNegativeReal = (term: string) => term.startsWith("-") && !term.endsWith("j");
  return terms.reduce((sum, term) =>
    isNegativeReal(term) ? `${sum} − ${term.slice(1)}` : `${sum} + ${term}`,
  );
}

export function formatShape(shape: number[]): string {
  return shape.join(" × ") || "scalar";
}

/** Such as "batch 8 × feature 16". */
export function formatNamedShape(shape: number[], axes: (string | null)[] = []): string {
  return shape.map((size, axis) => `${axes[axis] ?? ""} ${size}`.trim()).join(" × ") || "scalar";
}

/** An index, or the slice of `count` positions from it on an axis of this size. */
export function formatSpan(start: number, count: number, size: number): string {
  return count === 1 ? `${start}` : `${start}:${Math.min(start + count, size)}`;
}

export function counted(count: number, noun: string): string {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}
