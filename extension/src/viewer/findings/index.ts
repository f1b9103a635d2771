import type { Feature } from "../feature.ts";
import { Badge } from "./Badge.tsx";
import { FindingsTab } from "./FindingsTab.tsx";
import { TAB } from "./report.ts";

export const findings: Feature = { tab: { name: TAB, Panel: FindingsTab }, Tool: Badge };
