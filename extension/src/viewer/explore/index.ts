import type { Feature } from "../feature.ts";

export const explore: Feature = {};
