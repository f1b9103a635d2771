import type { ComponentType } from "preact";
import type { Phase, Value } from "./model/scene.ts";
import { useViewer, type ViewerState } from "./state.ts";

export interface Tab {
  /** Also listed in nbtensor/view/options.py, for `show(tab=)`. */
  name: string;
  Panel: ComponentType;
  /** The phases in which it is shown until the user chooses a tab. The first that lists one wins. */
  defaultFor?: (Phase | "start")[];
  /** Without this, every tape has the tab. */
  isOffered?: (state: ViewerState) => boolean;
}

/** What a feature adds to the viewer, by place. A part that has nothing to show renders nothing. */
export interface Feature {
  /** Whether it can show gradients that the timeline has not reached. If so, it is off during a quiz. */
  revealsAnswers?: boolean;
  tab?: Tab;
  /** At the right of the toolbar. */
  Tool?: ComponentType;
  /** A strip between the toolbar and the graph. */
  Bar?: ComponentType;
  /** A strip under the graph, which does not move the graph as it comes and goes. */
  Notice?: ComponentType;
  /** Over the cards, in the graph's own coordinates. */
  Overlay?: ComponentType;
  /** In the inspector, under the name of a value or gradient. */
  Editor?: ComponentType<{ value: Value; of: "data" | "gradient" }>;
}

/** Gives each viewer one of what `make` makes, for a feature to keep its own state in. */
export function perViewer<T extends object>(make: (state: ViewerState) => T) {
  const made = new WeakMap<ViewerState, T>();
  const of = (state: ViewerState): T => {
    const own = made.get(state) ?? make(state);
    made.set(state, own);
    return own;
  };
  return { of, use: () => of(useViewer()) };
}
