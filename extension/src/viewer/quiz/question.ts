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

/** An op that used the value, with its result's name, gradient and shape. The numbers are one element's. */
export interface Use {
  op: number;
  call: string;
  /** Such as " in turn 2 (for h₂)", where the same code used the value in other turns too. */
  turn?: string;
  name: string;
  gradient: string;
  shape: number[];
  /** The contribution, and its two factors if it is one product. */
  sent: Real | null;
  above: Real | null;
  slope: Real | null;
  /** In a quiz saved without `accepted`: the contribution, worked out from the rounded numbers on screen. */
  byHand?: Real | null;
}

/** A tensor to work an answer out from. `used` lists the elements that go into the answer. */
export interface Need {
  label: string;
  of: "data" | "gradient";
  shape: number[];
  numbers: Real[];
  used: number[];
  digits: number;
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
  /** The answer and what the numbers on screen give, and how far from one of them a computed number may be. */
  accepted?: Real[];
  tolerance?: number;
  needs?: Need[];
  /** The index that is asked for, if the value is a tensor. Then `name` and `gradient` end in it. */
  element?: number[];
  /** The gradient where that index has its row and column swapped. */
  transposed?: Real | null;
  /** What the last use adds up for that element. */
  products?: Real[];
}

declare module "../model/host.ts" {
  interface Options {
    quiz?: Question[];
  }
}

/** For a `Sentence`. */
export const code = (text: string) => `\`${text}\``;

/** For a `Sentence`, such as "`h₁ @ W` in turn 2 (for h₂)". */
export const where = ({ call, turn = "" }: Use) => code(call) + turn;

export function answerText({ answer, shape }: Derivative, precision: number): string {
  return answer === null ? formatShape(shape) : formatNumber(answer, precision);
}

export function statement(derivative: Derivative, precision: number): string {
  const verb = derivative.answer === null ? "has shape" : "=";
  return `${derivative.gradient} ${verb} ${answerText(derivative, precision)}`;
}
