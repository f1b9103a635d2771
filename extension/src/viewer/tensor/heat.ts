/**
 * Heat maps. Zero is transparent and strength is opacity, so one picture suits both themes.
 * Each pair of hues stays distinct under the common kinds of colour blindness.
 */

import { toReal } from "../model/format.ts";
import type { Preview, Role, Scalar } from "../model/scene.ts";

type Rgb = [number, number, number];

const HUES: Record<Role, { negative: Rgb; positive: Rgb }> = {
  data: { negative: [222, 62, 76], positive: [33, 113, 226] },
  gradient: { negative: [124, 82, 214], positive: [234, 108, 10] },
  tangent: { negative: [186, 120, 30], positive: [8, 150, 140] },
};
const WARNING: Rgb = [255, 214, 0];
const DEAD = "rgb(128 134 146 / 0.4)";
/** The byte codes of nbtensor/view/preview.py. */
const [ZERO, INFINITE, NAN] = [126, 254, 255];

/** Cells from -1 to 1, or not finite. 1 stands for `limit`, or else for the largest of these numbers. */
export function normalise(numbers: Scalar[], limit?: number): number[] {
  const reals = numbers.map(toReal);
  const unit =
    limit ?? reals.reduce((most, x) => (Number.isFinite(x) ? Math.max(most, Math.abs(x)) : most), 0);
  return reals.map((x) => (Number.isFinite(x) ? Math.max(-1, Math.min(x / (unit || 1), 1)) : x));
}

/** The address of a PNG or JPEG file. A browser tells which it is from its bytes. */
export function imageSource(file: string): string {
  return `data:image/png;base64,${file}`;
}

function rgba(level: number, role: Role): [...Rgb, number] {
  if (!Number.isFinite(level)) return [...WARNING, 1];
  return [...HUES[role][level < 0 ? "negative" : "positive"], Math.abs(level)];
}

export function cssColour(level: number, role: Role, strength = 1): string {
  const [red, green, blue, alpha] = rgba(level, role);
  return `rgb(${red} ${green} ${blue} / ${alpha * strength})`;
}

const canvas = document.createElement("canvas");
const context = canvas.getContext("2d", { willReadFrequently: true });

/** Infinity is yellow, and NaN a yellow and black check: hence four pixels to a cell. */
export function heatImage(levels: number[], columns: number, role: Role, dead: Preview["dead"] = []): string {
  const image = new ImageData(columns * 2, (levels.length / columns) * 2);
  const { data } = image;
  levels.forEach((level, cell) => {
    const [red, green, blue, alpha] = rgba(level, role);
    for (let corner = 0; corner < 4; corner++) {
      const x = (cell % columns) * 2 + (corner % 2);
      const y = Math.floor(cell / columns) * 2 + (corner >> 1);
      const brightness = Number.isNaN(level) && (x + y) % 2 ? 0 : 1;
      const at = (y * image.width + x) * 4;
      data[at] = red * brightness;
      data[at + 1] = green * brightness;
      data[at + 2] = blue * brightness;
      data[at + 3] = alpha * 255;
    }
  });
  canvas.width = image.width;
  canvas.height = image.height;
  context?.putImageData(image, 0, 0);
  if (context) context.fillStyle = DEAD;
  for (const [top, left, height, width] of dead) context?.fillRect(left * 2, top * 2, width * 2, height * 2);
  return canvas.toDataURL();
}

const thumbnails = new WeakMap<Preview, Partial<Record<Role, string>>>();

export function thumbnail(preview: Preview, role: Role): string | undefined {
  if ("missing" in preview) return undefined;
  if (preview.image) return imageSource(preview.image);
  const made = thumbnails.get(preview) ?? {};
  thumbnails.set(preview, made);
  made[role] ??= heatImage(
    "cells" in preview ? decode(preview.cells) : normalise(preview.numbers),
    preview.columns,
    role,
    preview.dead,
  );
  return made[role];
}

export function decode(cells: string): number[] {
  return Array.from(atob(cells), (character) => {
    const code = character.charCodeAt(0);
    return code === NAN ? Number.NaN : code === INFINITE ? Number.POSITIVE_INFINITY : code / ZERO - 1;
  });
}
