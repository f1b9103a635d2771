import type { ComponentType } from "preact";
import { ChainRuleTab } from "../chain/ChainRuleTab.tsx";
import type { Phase } from "../model/scene.ts";
import { GradientTab } from "./GradientTab.tsx";
import { TapeTab } from "./TapeTab.tsx";
import { ValueTab } from "./ValueTab.tsx";

export interface Tab {
  /** Also listed in nbtensor/view/options.py, for `show(tab=)`. */
  name: string;
  Panel: ComponentType;
  /** The phases in which it is shown until the user chooses a tab. The first that lists one wins. */
  suits?: (Phase | "start")[];
}

export const TABS: Tab[] = [
  { name: "Chain rule", Panel: ChainRuleTab, suits: ["backward", "tangent"] },
  { name: "Value", Panel: ValueTab, suits: ["start", "forward"] },
  { name: "Gradient", Panel: GradientTab },
  { name: "Tape", Panel: TapeTab },
];
