import type { ComponentProps, ComponentType } from "preact";
import { ChainRuleTab } from "./chain/ChainRuleTab.tsx";
import { explore } from "./explore/index.ts";
import { ExportButton } from "./export/ExportButton.tsx";
import type { Feature } from "./feature.ts";
import { findings } from "./findings/index.ts";
import { GradientTab } from "./inspector/GradientTab.tsx";
import { TapeTab } from "./inspector/TapeTab.tsx";
import { ValueTab } from "./inspector/ValueTab.tsx";
import { live } from "./live/index.ts";
import { quiz } from "./quiz/index.ts";
import { useViewer } from "./state.ts";
import { whatIf } from "./whatif/index.ts";

/** A function, since the tabs in it have slots of their own. */
const features = (): Feature[] => [
  { tab: { name: "Chain rule", Panel: ChainRuleTab, suits: ["backward", "tangent"] } },
  { tab: { name: "Value", Panel: ValueTab, suits: ["start", "forward"] } },
  { tab: { name: "Gradient", Panel: GradientTab } },
  { tab: { name: "Tape", Panel: TapeTab } },
  quiz,
  { ...findings, spoils: true },
  live,
  { ...whatIf, spoils: true },
  explore,
  { Tool: ExportButton },
];

/** A feature that is off keeps its place in the list, so that the others' parts keep their state. */
export function useFeatures(): Feature[] {
  const { isQuizzing } = useViewer();
  return features().map((feature) => (feature.spoils && isQuizzing ? {} : feature));
}

type Place = Exclude<keyof Feature, "tab" | "spoils">;
type PropsAt<At extends Place> = ComponentProps<NonNullable<Feature[At]>>;

/** Every feature's part for one place. */
export function Slot<At extends Place>({ at, ...props }: { at: At } & PropsAt<At>) {
  const parts = useFeatures().map((feature) => feature[at] as ComponentType<object> | undefined);
  return <>{parts.map((Part, i) => Part && <Part key={i} {...props} />)}</>;
}
