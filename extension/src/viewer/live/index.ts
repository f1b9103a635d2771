import type { Feature } from "../feature.ts";
import { Editor } from "./Editor.tsx";
import { Marks } from "./Marks.tsx";
import { SessionBar } from "./SessionBar.tsx";

export const live: Feature = { Bar: SessionBar, Overlay: Marks, Editor };
