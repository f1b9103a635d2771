import type { Feature } from "../feature.ts";
import { ExploreBar } from "./ExploreBar.tsx";
import { TurnPickers } from "./TurnPickers.tsx";

export const explore: Feature = { Bar: ExploreBar, Overlay: TurnPickers };
