import type { Feature } from "../feature.ts";
import { Grips } from "./Grips.tsx";
import { Strip } from "./Strip.tsx";
import { LeafEditor, TAB, WhatIfTab } from "./WhatIfTab.tsx";

export const whatIf: Feature = {
  tab: { name: TAB, Panel: WhatIfTab, isOffered: ({ program }) => !program.isLive },
  Notice: Strip,
  Overlay: Grips,
  Editor: LeafEditor,
};
