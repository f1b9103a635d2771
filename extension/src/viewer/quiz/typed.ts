/** Reads answers as students type them. */

const UNSIGNED = String.raw`(?:(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|inf|nan)`;
const FACTOR = String.raw`(?:[+-]?${UNSIGNED}|\([+-]?${UNSIGNED}\))`;
const TERM = `${FACTOR}(?:[*/]${FACTOR})*`;
const SUM = new RegExp(`^${TERM}(?:[+-]${TERM})*$`);
const MAX_LENGTH = 120;

export interface ParsedNumber {
  number: number;
  /** How many significant digits it was given to. */
  digits: number;
}

function tidy(typed: string): string {
  return typed
    .normalize("NFKC")
    .toLowerCase()
    .replace(/[−–—‐]/g, "-")
    .replace(/[×·⋅]/g, "*")
    .trim();
}

/** A number, or sums, products and fractions of numbers. "1,250" gives two results, and nonsense none. */
export function readNumber(typed: string): ParsedNumber[] {
  const text = tidy(typed)
    .replace(/^=|^tensor(?=\()/, "")
    .replace(/∞|infinity/g, "inf")
    .replace(/[⁄÷]/g, "/")
    .replace(/(?<=\d)\s(?=\d{3}(?!\d))|(?<![\d\s])\s+|\s+(?![\d\s])/g, "")
    .replace(/[*x]10\^/g, "e");
  const thousands = text.replace(/(?<![\d.,])[1-9]\d{0,2}(,\d{3})+(?![\d,])/g, (n) => n.replaceAll(",", ""));
  return [...new Set([text.replaceAll(",", "."), thousands])]
    .filter((spelling) => spelling.length <= MAX_LENGTH && SUM.test(spelling))
    .map((spelling) => {
      const number = evaluate(spelling);
      return { number, digits: digitsOf(spelling, number) };
    });
}

/** Zeros at the end count after a decimal point, and not in 1200. A calculation has its result's digits. */
function digitsOf(spelling: string, number: number): number {
  const written = spelling.match(/^\(?[+-]?([\d.]+)(e[+-]?\d+)?\)?$/)?.[1];
  const digits = written?.includes(".")
    ? written.replace(".", "")
    : (
        written ??
        Math.abs(number)
          .toExponential(6)
          .replace(/\.|e.*/g, "")
      ).replace(/0+$/, "");
  return digits.replace(/^0+/, "").length;
}

function evaluate(sum: string): number {
  let [total, term] = [0, 0];
  for (const [, sign, factor = ""] of `+${sum}`.matchAll(new RegExp(`([-+*/])(${FACTOR})`, "g"))) {
    const number = Number(factor.replace(/[()]/g, "").replace("inf", "Infinity"));
    if (sign === "*") term *= number;
    else if (sign === "/") term /= number;
    else [total, term] = [total + term, sign === "-" ? -number : number];
  }
  return total + term;
}

export function readShape(typed: string): number[] | undefined {
  const text = tidy(typed);
  const inside = text.replace(/^(torch\.)?size/, "").replace(/^[([\s]+|[)\]\s,]+$/g, "");
  if (inside === "scalar" || /^(\(\s*\)|\[\s*\])$/.test(text)) return [];
  const sizes = inside.split(/\s*(?:[x*,;]|by)\s*|\s+/);
  return sizes.every((size) => /^\d+$/.test(size)) ? sizes.map(Number) : undefined;
}
