import type { Feature } from "../feature.ts";
import { Ask } from "./Ask.tsx";
import { Flows } from "./Flows.tsx";
import { TAB } from "./inquiry.ts";
import { WhyTab } from "./WhyTab.tsx";

export const why: Feature = {
  tab: { name: TAB, Panel: WhyTab },
  Overlay: Flows,
  Editor: Ask,
};
