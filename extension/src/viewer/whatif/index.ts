import type { Feature } from "../feature.ts";
import { ChangeNotice } from "./ChangeNotice.tsx";
import { DragHandles } from "./DragHandles.tsx";
import { LeafEditor, TAB, WhatIfTab } from "./WhatIfTab.tsx";

export const whatIf: Feature = {
  tab: { name: TAB, Panel: WhatIfTab, isOffered: ({ program }) => !program.isLive },
  Notice: ChangeNotice,
  Overlay: DragHandles,
  Editor: LeafEditor,
};
