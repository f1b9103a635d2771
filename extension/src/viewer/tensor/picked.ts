/** The element that the user clicked or typed, for "Why?" and "Differentiate from here" to ask about. */

import { signal } from "@preact/signals";
import { perViewer } from "../feature.ts";

const picked = perViewer(() => signal({ value: -1, text: "" }));

export type Picked = ReturnType<typeof usePicked>;

/** A value's data and its gradient share their picked element. Picking in another value drops it. */
export function usePicked(value: number) {
  const current = picked.use();
  const text = current.value.value === value ? current.value.text : "";
  const words = text.split(/[\s,[\]()]+/).filter(Boolean);
  const index = words.length ? words.map(Number) : undefined;
  const type = (typed: string) => {
    current.value = { value, text: typed };
  };
  /** A second click on an element lets it go. */
  const toggle = (element: number[]) => type(String(element) === String(index) ? "" : element.join(", "));
  return { text, index, type, toggle };
}
