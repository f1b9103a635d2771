/** Colours for the numbers that nbtensor/view/measures.py gives. */

import { formatNumber } from "../model/format.ts";
import type { Real } from "../model/scene.ts";

export type Measure = "gradient" | "time" | "saved";

declare module "../model/host.ts" {
  interface Requests {
    measure: {
      /** With `pass`, gradients from later passes do not count. */
      request: { by: Measure; pass?: number; spans: [first: number, last: number][]; values: number[] };
      answer: { figures: (Real | null)[] };
    };
  }
}

export interface Tint {
  by: Measure;
  colour: string;
  /** A colour that can be read on it. */
  ink: string;
  text: string;
}

/** From matplotlib's viridis, whose lightness rises steadily whatever one's colour vision. */
export const RAMP = ["#440154", "#3b528b", "#21918c", "#5ec962", "#fde725"];

function withUnit(figure: number, units: string[], base: number): string {
  const power = Math.max(0, Math.min(Math.floor(Math.log(figure) / Math.log(base)), units.length - 1));
  return `${formatNumber(figure / base ** power, 3)} ${units[power]}`;
}

export const MEASURES: Record<Measure, { name: string; ofFold: string; format(figure: number): string }> = {
  gradient: { name: "Gradient size", ofFold: "its largest norm", format: (norm) => formatNumber(norm, 2) },
  time: {
    name: "Time",
    ofFold: "its ops' total forward time",
    format: (seconds) => withUnit(seconds * 1e6, ["µs", "ms", "s"], 1000),
  },
  saved: {
    name: "Saved bytes",
    ofFold: "all that its ops save for backward",
    format: (bytes) => withUnit(bytes, ["B", "KiB", "MiB", "GiB"], 1024),
  },
};

/** On a log scale from `low` to `high`. Zero is off that scale, and so are NaN and infinity. */
export function tintOf(by: Measure, figure: Real, low: number, high: number): Tint {
  if (typeof figure !== "number")
    return { by, colour: "var(--alarm)", ink: "var(--paper)", text: `${figure}` };
  const text = MEASURES[by].format(figure);
  if (figure === 0) return { by, colour: "var(--rule)", ink: "var(--ink)", text };
  const share = high > low ? Math.log(figure / low) / Math.log(high / low) : 1;
  const along = share * (RAMP.length - 1);
  const stop = Math.min(Math.floor(along), RAMP.length - 2);
  const colour = `color-mix(in srgb, ${RAMP[stop]}, ${RAMP[stop + 1]} ${(along - stop) * 100}%)`;
  return { by, colour, ink: share < 0.44 ? "#fff" : "#000", text };
}
