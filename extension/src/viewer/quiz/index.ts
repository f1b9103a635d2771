import type { Feature } from "../feature.ts";
import { Marks } from "./Marks.tsx";
import { QuizBar } from "./QuizBar.tsx";

export const quiz: Feature = { Notice: QuizBar, Overlay: Marks };
