/** The small lines under a card's shape: the names of its axes, and the slice that it shows. */

import type { Value } from "../model/scene.ts";
import type { Tape } from "../model/tape.ts";
import { fitText, textWidth } from "./text.ts";

const SHORT = new Map(
  Object.entries({ channel: "chan", feature: "feat", token: "tok", depth: "d", height: "h", width: "w" }),
);

export function captionsOf({ axes, data, gradients }: Value, tape: Tape) {
  // The two differ only if the tape kept one of them whole, and just a sketch of the other.
  const [own, gradient] = [data, gradients.at(-1)?.total ?? data].map((index) => tape.preview(index).part);
  const parts = [own, gradient !== own && gradient && `∇ ${gradient}`].filter(Boolean);
  return { names: axes, part: parts.length ? `shows ${parts.join(", ")}` : undefined };
}

/** In full if they fit, and else shortened, so that names never make a card wider. */
export function axisNames(axes: (string | null)[], room: number): string {
  const written = (shorten: (name: string) => string) =>
    axes.map((name) => name?.split("×").map(shorten).join("×") ?? "?").join(", ");
  const initials = written((name) => (name === "head" ? name : (Array.from(name)[0] ?? "")));
  const choices = [written((name) => name), written((name) => SHORT.get(name) ?? name)];
  return choices.find((text) => textWidth(text, "tiny") <= room) ?? fitText(initials, "tiny", room);
}
