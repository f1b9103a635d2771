import type { Feature } from "../feature.ts";

export const findings: Feature = {};
