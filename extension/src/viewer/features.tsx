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
import { parameters } from "./parameters/index.tsx";
import { quiz } from "./quiz/index.ts";
import { useViewer } from "./state.ts";
import { AttentionTab } from "./tensor/AttentionTab.tsx";
import { whatIf } from "./whatif/index.ts";
import { why } from "./why/index.ts";

/** A function, not a constant, because of an import cycle: some of these tabs import `FeatureSlot`. */
const features = (): Feature[] => [
  { tab: { name: "Chain rule", Panel: ChainRuleTab, defaultFor: ["backward", "tangent"] } },
  { tab: { name: "Value", Panel: ValueTab, defaultFor: ["start", "forward"] } },
  { tab: { name: "Gradient", Panel: GradientTab } },
  { tab: { name: "Attention", Panel: AttentionTab, isOffered: ({ tape }) => Boolean(tape.scene.attention) } },
  { ...why, revealsAnswers: true },
  { tab: { name: "Tape", Panel: TapeTab } },
  quiz,
  { ...findings, revealsAnswers: true },
  { ...parameters, revealsAnswers: true },
  live,
  { ...whatIf, revealsAnswers: true },
  explore,
  { Tool: ExportButton },
];

/** A feature that is off keeps its place in the list, so that the others' parts keep their state. */
export function useFeatures(): Feature[] {
  const { isQuizzing } = useViewer();
  return features().map((feature) => (feature.revealsAnswers && isQuizzing ? {} : feature));
}

type Place = Exclude<keyof Feature, "tab" | "revealsAnswers">;
type PropsAt<At extends Place> = ComponentProps<NonNullable<Feature[At]>>;

/** Every feature's part for one place. */
export function FeatureSlot<At extends Place>({ at, ...props }: { at: At } & PropsAt<At>) {
  const parts = useFeatures().map((feature) => feature[at] as ComponentType<object> | undefined);
  return <>{parts.map((Part, i) => Part && <Part key={i} {...props} />)}</>;
}
