/** Says whether an answer is right and, if it is not, what probably went wrong. No hint has the answer. */

import { toReal } from "../model/format.ts";
import type { Real } from "../model/scene.ts";
import { code, type Question, type Use, where } from "./question.ts";
import { type ParsedNumber, readNumber, readShape } from "./typed.ts";

export type Mark =
  | { verdict: "right" }
  /** A `slip` is a known mistake, which its hint names. Other hints give the method. Code is in backticks. */
  | { verdict: "slip" | "wrong" | "unreadable"; hint: string };

/** An answer is taken for a slip within this part of the slip's number, since its factors were rounded. */
const NEAR = 0.01;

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

/** Equal for two spellings of one answer, such as 1.5, 1.50 and 3/2. */
export function meaningOf(question: Question, typed: string): string {
  return String(question.answer === null ? readShape(typed) : readNumber(typed)[0]?.number.toPrecision(12));
}

/**
 * Whether a number is `exact` to the digits given, two at least, or is within the tolerance.
 * nbtensor/checks/marking.py has the same rule, and tests/checks/marking.json holds both to the same cases.
 */
export function roundsTo({ number, digits }: ParsedNumber, exact: number, tolerance: number): boolean {
  if (!Number.isFinite(number) || !Number.isFinite(exact)) return Object.is(number, exact);
  // 0.10 is 0.0986 to the place given. A bare 0.1 must be right to the gradient's own second digit.
  const size = digits < 2 ? Math.min(Math.abs(number), Math.abs(exact)) : Math.abs(number);
  const firstPlace = Math.floor(Math.log10(size * (1 + 1e-6)));
  const halfUnit = 10 ** (firstPlace + 1 - Math.max(digits, 2)) / 2;
  // A tie may be rounded either way, though float32 has it a little to one side.
  return Math.abs(number - exact) <= Math.max(halfUnit + 1e-6 * Math.abs(exact), tolerance);
}

const real = (number: Real | null = null) => (number === null ? Number.NaN : toReal(number));
const sum = (numbers: number[]) => numbers.reduce((total, number) => total + number, 0);

function markNumber(question: Question, typed: ParsedNumber): Mark {
  const { number, digits } = typed;
  const answer = real(question.answer);
  const { accepted = savedAnswers(question), tolerance = 1e-4 * Math.abs(answer) } = question;
  if (accepted.some((exact) => roundsTo(typed, real(exact), tolerance))) return { verdict: "right" };

  const off = (from: number) => Math.abs(number - from) || 0;
  const explains = (slipped: number) =>
    !Number.isNaN(slipped) &&
    roundsTo(typed, slipped, NEAR * Math.abs(slipped)) &&
    // A slope of 1 makes a slip that changes nothing.
    !(Number.isFinite(answer) && off(slipped) + tolerance >= off(answer));
  // For 0 × inf = NaN, an answer of 0 is no slip, though it equals the gradient from above.
  const slips = Number.isNaN(answer) && number === 0 ? [] : slipsOf(question);
  const [slip] = slips
    .filter(([slipped]) => explains(slipped))
    .sort(([one], [other]) => off(Math.fround(one)) - off(Math.fround(other)));
  if (slip) return { verdict: "slip", hint: slip[1] };
  if (digits < 2 && Number(answer.toPrecision(1)) === number) {
    return { verdict: "slip", hint: "That is right to one digit. Give two significant digits or more." };
  }
  if (roundsTo({ number, digits: Math.min(digits, 2) }, answer, NEAR * Math.abs(answer))) {
    return { verdict: "slip", hint: "That is very near. Check your last digit, and round only at the end." };
  }
  return { verdict: "wrong", hint: generalHint(question, number) };
}

/** The right answers of a quiz that was saved without a list of them. */
function savedAnswers({ answer, uses }: Question): number[] {
  const shown = (number: Real | null) => Number(real(number).toPrecision(3));
  const moved = (instead: (use: Use) => number) =>
    real(answer) + sum(uses.map((use) => instead(use) - real(use.sent) || 0));
  const byHand = [moved((use) => real(use.byHand)), moved((use) => shown(use.above) * shown(use.slope))];
  return [real(answer), ...byHand.filter((one) => Math.abs(one / real(answer) - 1) < 0.5)];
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
  const others = (use: Use) =>
    useCount > 3
      ? "each use sends"
      : `${uses.flatMap((other) => (other === use ? [] : where(other))).join(" and ")} send${useCount > 2 ? "" : "s"}`;
  const products = (question.products ?? []).map(real);
  const last = uses.at(-1);
  const goesInto = `${name} goes into ${products.length} elements of ${code(last?.name ?? "")}`;
  return [
    ...paths.map(({ use, part }): [number, string] => [
      part,
      `That is one path alone, through ${where(use)}. ${used}: add what ${others(use)} back.`,
    ]),
    ...(useCount > 2 ? paths : []).map(({ use, part }): [number, string] => [
      answer - part,
      `A path is missing: ${name} also goes into ${where(use)}. Add what that sends back.`,
    ]),
    [
      real(question.transposed),
      `That is the transposed element. The row comes first in ${name}, and then the column.`,
    ],
    ...(products.length > 1 ? products : []).flatMap((product): [number, string][] => [
      [answer - sum(products) + product, `That has one product alone. ${goesInto}: add a product for each.`],
      [answer - product, `A product is missing. ${goesInto}: add a product for each.`],
    ]),
    [all("slope"), `That is the local slope alone. Multiply it by the gradient from above, ${above}.`],
    [all("above"), `That is the gradient from above alone. Multiply it by the local slope of ${calls}.`],
    [-answer, `Check the sign: does the result go up or down as ${name} goes up?`],
    ...paths.map(({ use, part }): [number, string] => [
      answer - 2 * part,
      `Check the sign of what ${where(use)} sends back.`,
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

function generalHint({ name, answer, uses, useCount, element }: Question, number: number): string {
  const use = uses.at(-1);
  if (!use) return `If ${name} goes up a little, by how many times that much does ${name} go up?`;
  if (!Number.isFinite(real(answer)) && Number.isFinite(number)) {
    return "Work it out as floating point would. Is every factor finite here?";
  }
  if (element) {
    const method = `multiply the gradient from above by the slope of ${code(use.call)} there`;
    const rest = useCount > 1 ? " Add these up, with what the other uses sent." : " Add these up.";
    return `For each element of ${code(use.name)} that ${name} goes into, ${method}.${rest}`;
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
