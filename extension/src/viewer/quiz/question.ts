/** What nbtensor/view/quiz.py says of each gradient that a quiz asks for. */

import type { Part } from "../model/explanation.ts";
import { formatNumber, formatShape } from "../model/format.ts";
import type { Real } from "../model/scene.ts";

/** A gradient by its name, such as "∂loss/∂y". Without an `answer`, only its shape is of interest. */
export interface Derivative {
  gradient: string;
  shape: number[];
  answer: Real | null;
}

/** An op that used the value, with its result's name, gradient and shape. The numbers are a scalar's. */
export interface Use {
  op: number;
  call: string;
  name: string;
  gradient: string;
  shape: number[];
  /** The contribution, which is `above` times `slope`. */
  sent: Real | null;
  above: Real | null;
  slope: Real | null;
  /** The contribution, worked out from the rounded numbers on screen. */
  byHand: Real | null;
}

export interface Question extends Derivative {
  /** The position that would show the answer. */
  at: number;
  pass: number;
  value: number;
  name: string;
  data: Real | null;
  /** The pass's seeds, unless it starts from a plain 1. */
  given: Derivative[];
  /** The last few of `useCount`. The value that a pass starts from has none. */
  uses: Use[];
  useCount: number;
  worked: Part[];
}

declare module "../model/host.ts" {
  interface Options {
    quiz?: Question[];
  }
}

/** For a `Sentence`. */
export const code = (text: string) => `\`${text}\``;

export function answerText({ answer, shape }: Derivative, precision: number): string {
  return answer === null ? formatShape(shape) : formatNumber(answer, precision);
}

export function statement(derivative: Derivative, precision: number): string {
  const verb = derivative.answer === null ? "has shape" : "=";
  return `${derivative.gradient} ${verb} ${answerText(derivative, precision)}`;
}
