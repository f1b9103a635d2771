import type { Feature } from "../feature.ts";

export const whatIf: Feature = {};
