import type { ComponentProps, ComponentType } from "preact";
import { ChainRuleTab } from "./chain/ChainRuleTab.tsx";
import { explore } from "./explore/index.ts";
import type { Feature } from "./feature.ts";
import { findings } from "./findings/index.ts";
import { GradientTab } from "./inspector/GradientTab.tsx";
import { TapeTab } from "./inspector/TapeTab.tsx";
import { ValueTab } from "./inspector/ValueTab.tsx";
import { live } from "./live/index.ts";
import { whatIf } from "./whatif/index.ts";

/** A function, since the tabs in it have slots of their own. */
export const features = (): Feature[] => [
  { tab: { name: "Chain rule", Panel: ChainRuleTab, suits: ["backward", "tangent"] } },
  { tab: { name: "Value", Panel: ValueTab, suits: ["start", "forward"] } },
  { tab: { name: "Gradient", Panel: GradientTab } },
  { tab: { name: "Tape", Panel: TapeTab } },
  findings,
  live,
  whatIf,
  explore,
];

type Place = Exclude<keyof Feature, "tab">;
type PropsAt<At extends Place> = ComponentProps<NonNullable<Feature[At]>>;

/** Every feature's part for one place. */
export function Slot<At extends Place>({ at, ...props }: { at: At } & PropsAt<At>) {
  const parts = features().map((feature) => feature[at] as ComponentType<object> | undefined);
  return <>{parts.map((Part, i) => Part && <Part key={i} {...props} />)}</>;
}
