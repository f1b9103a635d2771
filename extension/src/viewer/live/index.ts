import type { Feature } from "../feature.ts";

export const live: Feature = {};
