/** The small lines under a card's shape: the names of its axes, its tokens, and the slice that it shows. */

import type { Value } from "../model/scene.ts";
import type { Tape } from "../model/tape.ts";
import { fitText, textWidth } from "./text.ts";

const SHORT = new Map(
  Object.entries({ channel: "chan", feature: "feat", token: "tok", depth: "d", height: "h", width: "w" }),
);

export function captionsOf({ axes, text, data, gradients }: Value, tape: Tape) {
  // The two differ only if the tape kept one of them whole, and just a sketch of the other.
  const [own, gradient] = [data, gradients.at(-1)?.total ?? data].map((index) => tape.preview(index).part);
  const parts = [own, gradient !== own && gradient && `∇ ${gradient}`].filter(Boolean);
  return { names: axes, text, part: parts.length ? `shows ${parts.join(", ")}` : undefined };
}

/** As many of a text's first words as fit. */
export function firstWords(text: string, room: number): string {
  const words = text.split(" ");
  const cuts = words.map((_, dropped) =>
    dropped ? `“${words.slice(0, -dropped).join(" ")}…”` : `“${text}”`,
  );
  return cuts.find((cut) => textWidth(cut, "tiny") <= room) ?? fitText(text, "tiny", room);
}

/** In full if they fit, and else shortened, so that names never make a card wider. */
export function axisNames(axes: (string | null)[], room: number): string {
  const written = (shorten: (name: string) => string) =>
    axes.map((name) => name?.split("×").map(shorten).join("×") ?? "?").join(", ");
  const initials = written((name) => (name === "batch" || SHORT.has(name) ? name.slice(0, 1) : name));
  const choices = [written((name) => name), written((name) => SHORT.get(name) ?? name)];
  return choices.find((text) => textWidth(text, "tiny") <= room) ?? fitText(initials, "tiny", room);
}
