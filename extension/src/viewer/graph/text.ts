/** SVG neither wraps nor clips text, so it is measured and cut here, in the fonts of graph.css. */

import { MONO, SANS } from "../styles/install.ts";

const FONTS = {
  title: `600 13px ${SANS}`,
  label: `12px ${SANS}`,
  small: `11px ${SANS}`,
  tiny: `10px ${SANS}`,
  number: `13px ${MONO}`,
  cell: `11px ${MONO}`,
  pill: `11.5px ${MONO}`,
  caption: `600 14px ${SANS}`,
};
export type Font = keyof typeof FONTS;

const context = document.createElement("canvas").getContext("2d");
const widths = new Map<string, number>();

export function textWidth(text: string, font: Font): number {
  const key = `${font} ${text}`;
  let width = widths.get(key);
  if (width === undefined) {
    if (context) context.font = FONTS[font];
    width = context?.measureText(text).width ?? text.length * 8;
    if (widths.size > 20_000) widths.clear();
    widths.set(key, width);
  }
  return width;
}

/** As many of a list's first items as fit, since half of a number or a keyword says nothing. */
export function fitList(text: string, font: Font, room: number): string {
  const items = text.split(", ");
  for (let kept = items.length; kept > 0; kept--) {
    const cut = items.slice(0, kept).join(", ") + (kept < items.length ? ", …" : "");
    if (textWidth(cut, font) <= room + 0.5) return cut;
  }
  return "";
}

/** Cuts from the middle: paths and calls differ most at their ends. */
export function fitText(text: string, font: Font, room: number): string {
  if (textWidth(text, font) <= room + 0.5) return text;
  const plain = text.replace(/\btorch\./g, "").replace(/\s+/g, " ");
  if (textWidth(plain, font) <= room) return plain;
  const letters = Array.from(plain);
  for (let kept = Math.min(letters.length, Math.ceil(room / 4)); kept > 1; kept--) {
    const cut = [...letters.slice(0, Math.ceil(kept / 2)), "…", ...letters.slice(-Math.floor(kept / 2))].join(
      "",
    );
    if (textWidth(cut, font) <= room) return cut;
  }
  return "…";
}
