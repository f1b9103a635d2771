/** Says whether an answer is right and, if it is not, what probably went wrong. No hint has the answer. */

import { toReal } from "../model/format.ts";
import type { Real } from "../model/scene.ts";
import { code, type Question } from "./question.ts";
import { type ParsedNumber, readNumber, readShape } from "./typed.ts";

export type Mark =
  | { verdict: "right" }
  /** A `slip` is a known mistake, which its hint names. Other hints give the method. Code is in backticks. */
  | { verdict: "slip" | "wrong" | "unreadable"; hint: string };

/** The relative error allowed. Rounding a factor to three digits can cost half, and the product half. */
const TOLERANCE = 0.01;
/** An answer within the tolerance is still a slip if it is this much nearer to the slip's number. */
const SLIP_MARGIN = 0.002;

export function mark(question: Question, typed: string): Mark {
  if (question.answer === null) {
    const shape = readShape(typed);
    const hint = "This gradient is a tensor. Type its shape, with × or a comma between the sizes.";
    return shape ? markShape(question, shape) : { verdict: "unreadable", hint };
  }
  const marks = readNumber(typed).map((parsed) => markNumber(question, parsed));
  const hint = "Type a number: a decimal, a fraction, a product of numbers, inf or nan.";
  return marks.find(({ verdict }) => verdict === "right") ?? marks[0] ?? { verdict: "unreadable", hint };
}

const real = (number: Real | null) => (number === null ? Number.NaN : toReal(number));
const sum = (numbers: number[]) => numbers.reduce((total, number) => total + number, 0);

function markNumber(question: Question, { number, digits = 0 }: ParsedNumber): Mark {
  const answer = real(question.answer);
  const rounds = (exact: number) =>
    digits >= 2 && digits <= 17 && Number(exact.toPrecision(digits)) === number;
  if (Object.is(number, answer) || rounds(answer)) return { verdict: "right" };

  const { uses } = question;
  const scale = Math.max(Math.abs(answer), sum(uses.map(({ sent }) => Math.abs(real(sent)) || 0)));
  const byHand = answer + sum(uses.map(({ sent, byHand }) => real(byHand) - real(sent) || 0));
  const off = Math.min(Math.abs(number - answer), Math.abs(number - byHand));
  const isNear = Number.isFinite(off) && off <= TOLERANCE * scale;
  // A slope near 1, or a faint second path, puts a slip within the tolerance. The nearer of the two counts.
  const explains = (slipped: number) => {
    const from = Math.abs(number - slipped);
    if (isNear) return from + SLIP_MARGIN * scale < off;
    return (
      number === slipped ||
      (Number.isFinite(from) && (rounds(slipped) || from <= TOLERANCE * Math.abs(slipped)))
    );
  };
  // For 0 × inf = NaN, an answer of 0 is no slip, though it equals the gradient from above.
  const slips = Number.isNaN(answer) && number === 0 ? [] : slipsOf(question);
  const [slip] = slips
    .filter(([slipped]) => explains(slipped))
    .sort(([one], [other]) => Math.abs(number - one) - Math.abs(number - other));
  if (slip) return { verdict: "slip", hint: slip[1] };
  return isNear ? { verdict: "right" } : { verdict: "wrong", hint: generalHint(question, number) };
}

/** The number that each of the usual slips leads to, likeliest first. */
function slipsOf({ name, uses, useCount, ...question }: Question): [number, string][] {
  const answer = real(question.answer);
  const sent = uses.map((use) => real(use.sent));
  const all = (key: "slope" | "above") =>
    useCount === uses.length && useCount ? sum(uses.map((use) => real(use[key]))) : Number.NaN;
  const above = [...new Set(uses.map(({ gradient }) => gradient))].join(" or ");
  const calls = [...new Set(uses.map(({ call }) => code(call)))].join(" or ");
  const used = `${name} is used ${times(useCount)}`;
  const paths = (useCount > 1 ? uses : []).map((use, i) => ({ use, part: sent[i] ?? Number.NaN }));
  return [
    ...paths.map(({ use, part }): [number, string] => [
      part,
      `That is one path alone, through ${code(use.call)}. ${used}: add what each use sends back.`,
    ]),
    ...(useCount > 2 ? paths : []).map(({ use, part }): [number, string] => [
      answer - part,
      `A path is missing: ${name} also goes into ${code(use.call)}. Add what that sends back.`,
    ]),
    [all("slope"), `That is the local slope alone. Multiply it by the gradient from above, ${above}.`],
    [all("above"), `That is the gradient from above alone. Multiply it by the local slope of ${calls}.`],
    [-answer, `Check the sign: does the result go up or down as ${name} goes up?`],
    ...paths.map(({ use, part }): [number, string] => [
      answer - 2 * part,
      `Check the sign of what ${code(use.call)} sends back.`,
    ]),
    useCount > 1
      ? [sent.reduce((product, part) => product * part), `${used}. Separate paths add, and do not multiply.`]
      : [
          all("above") + all("slope"),
          "The gradient from above and the local slope multiply, and do not add.",
        ],
    [
      real(question.data),
      `That is the value of ${name}. Its gradient says how fast the result changes with it.`,
    ],
  ];
}

function generalHint({ name, answer, uses, useCount }: Question, number: number): string {
  const [use] = uses;
  if (!use) return `If ${name} goes up a little, by how many times that much does ${name} go up?`;
  if (!Number.isFinite(real(answer)) && Number.isFinite(number)) {
    return "Work it out as floating point would. Is every factor finite here?";
  }
  if (useCount > 1) {
    const method = "For each use, multiply the gradient from above by the local slope. Then add.";
    return `${name} is used ${times(useCount)}. ${method}`;
  }
  const summed = use.shape.some((size) => size > 1) ? ", and sum over its elements" : "";
  const slope = `the slope of ${code(use.call)} with respect to ${name}`;
  return `Multiply the gradient from above, ${use.gradient}, by ${slope}${summed}.`;
}

function markShape({ name, shape, uses }: Question, typed: number[]): Mark {
  const same = (one: number[], other: number[]) => one.join() === other.join();
  if (same(typed, shape)) return { verdict: "right" };
  const withoutOnes = (sizes: number[]) => sizes.filter((size) => size !== 1);
  const output = uses.find((use) => same(use.shape, typed));
  const whose = output ? `That is the shape of the output, ${output.name}. ` : "";
  const rule = `A gradient has one number for each element of ${name}.`;
  const extra = typed.length - shape.length;
  const isBroadcast = extra >= 0 && shape.every((size, axis) => size === 1 || size === typed[axis + extra]);
  const slips: [boolean, string][] = [
    [extra === 0 && same(typed.toSorted(), shape.toSorted()), `That is transposed. ${rule}`],
    [same(withoutOnes(typed), withoutOnes(shape)), `Check the axes of size 1. ${rule}`],
    [
      isBroadcast,
      `A sum is missing: each element of ${name} is used many times, and what comes back adds up.`,
    ],
    [output !== undefined, rule],
  ];
  const slip = slips.find(([fits]) => fits);
  return slip ? { verdict: "slip", hint: whose + slip[1] } : { verdict: "wrong", hint: rule };
}

function times(count: number): string {
  return count === 2 ? "twice" : `${count} times`;
}
