/** Which values can be changed, and in what steps. */

import { isScalar } from "../graph/cardContent.ts";
import { toReal } from "../model/format.ts";
import type { Value } from "../model/scene.ts";
import type { Tape } from "../model/tape.ts";
import type { ViewerState } from "../state.ts";

/** Why this viewer has no what-if controls, if it has none. */
export function whyNoWhatIf({ tape: { scene } }: ViewerState): string | null {
  const advice = "To try other inputs, show the session's tape in another cell.";
  return scene.session ? `This viewer follows the program itself. ${advice}` : scene.noReplay;
}

/** A value's elements, if they are real and few enough for the scene to hold. */
export function elementsOf(tape: Tape, value: Value): number[] | undefined {
  const preview = tape.preview(value.data);
  return "numbers" in preview && !value.dtype.includes("complex") ? preview.numbers.map(toReal) : undefined;
}

export function scalarOf(tape: Tape, value: Value): number | undefined {
  return isScalar(value) ? elementsOf(tape, value)?.[0] : undefined;
}

export function isFloat(value: Value): boolean {
  return value.dtype.includes("float");
}

/** A round number that is one to about three times the largest of these. */
export function scaleOf(numbers: number[]): number {
  const largest = Math.max(0, ...numbers.filter(Number.isFinite).map(Math.abs));
  const power = 10 ** Math.round(Math.log10(largest || 1));
  // A float32 0.1 is a little more than a tenth.
  return power * ([1, 2].find((times) => largest <= times * power * 1.001) ?? 5);
}

/**
 * The number after a drag of so many pixels. A hundred pixels change it by one `scale`.
 * A fraction of a pixel, as Shift gives, rounds it ten times as finely.
 */
export function afterDrag(value: Value, from: number, pixels: number, scale: number): number {
  const start = Number.isFinite(from) ? from : 0;
  if (value.dtype === "bool") return pixels ? Number(pixels > 0) : start;
  if (!isFloat(value)) return start + Math.round(pixels / 10);
  const stepsPerPixel = Number.isInteger(pixels) ? 1 : 10;
  const step = scale / 100 / stepsPerPixel;
  return Number((Math.round(start / step + pixels * stepsPerPixel) * step).toPrecision(12));
}
