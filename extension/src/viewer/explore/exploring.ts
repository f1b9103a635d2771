import { computed, signal } from "@preact/signals";
import { perViewer } from "../feature.ts";
import { highlightedBy } from "../model/highlight.ts";
import { coneOf, type Side } from "./cone.ts";
import type { Tint } from "./tints.ts";

export const exploring = perViewer((state) => {
  const cone = signal<{ id: string; side: Side } | null>(null);
  return {
    cone,
    /** By the id of a card's item. */
    tints: signal<ReadonlyMap<string, Tint>>(new Map()),
    /** The ids of the items that are not dimmed, or null while none is. */
    highlighted: computed(() => {
      const { tape } = state;
      if (cone.value && tape.item(cone.value.id)) return coneOf(tape, cone.value.id, cone.value.side);
      return state.highlightedOps.value && highlightedBy(tape, state.highlightedOps.value);
    }),
    clearHighlight() {
      cone.value = null;
      state.highlightedOps.value = null;
    },
  };
});
