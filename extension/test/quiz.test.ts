import assert from "node:assert/strict";
import { test } from "node:test";
import { mark } from "../src/viewer/quiz/marking.ts";
import type { Question, Use } from "../src/viewer/quiz/question.ts";
import { readNumber, readShape } from "../src/viewer/quiz/typed.ts";

function use(call: string, above: number, slope: number, more: Partial<Use> = {}): Use {
  const named = { op: 0, call, name: "y", gradient: "∂loss/∂y", shape: [] };
  return { ...named, above, slope, sent: above * slope, byHand: null, ...more };
}

function ask(uses: Use[], more: Partial<Question> = {}): Question {
  const answer = uses.reduce((total, { sent }) => total + Number(sent), 0);
  const named = { at: 1, pass: 0, value: 0, name: "z", gradient: "∂loss/∂z", shape: [], data: 0.8 };
  return { ...named, answer, given: [], worked: [], uses, useCount: uses.length, ...more };
}

function assertMarks(question: Question, cases: Record<string, RegExp>) {
  for (const [typed, expected] of Object.entries(cases)) {
    assert.match(Object.values(mark(question, typed)).join(": "), expected, typed);
  }
}

test("a number is read however it is typed", () => {
  const cases: [number, string[]][] = [
    [
      0.25,
      ["0.25", ".25", "1/4", " 1 / 4 ", "0,25", "+0.25", "2.5E-1", "¼", "= 0.25", "tensor(0.25)", "０.２５"],
    ],
    [-0.002, ["-2e-3", "−0.002", "– 0,002", "(-0.002)", "-2 × 10^-3", "2/-1000"]],
    [-1.5, ["-3 * 0.5", "0.5·(−3)", "1.5 - 2*1.5", "0.5 + -2", "-1.5e0"]],
    [12345.5, ["12,345.5", "12 345,5"]],
    [Number.NEGATIVE_INFINITY, ["-inf", "−∞", "-Infinity"]],
    [Number.NaN, ["nan", "NaN"]],
  ];
  for (const [number, spellings] of cases) {
    for (const typed of spellings) assert.equal(readNumber(typed)[0]?.number, number, typed);
  }
  assert.deepEqual(
    readNumber("1,250").map(({ number }) => number),
    [1.25, 1250],
  );
});

test("what is not a number has no reading", () => {
  for (const typed of [
    "",
    " ",
    "-",
    ".",
    "abc",
    "1..2",
    "1 2",
    "1 1/2",
    "3x4",
    "2*y",
    "0x10",
    "2**3",
    "1e",
  ]) {
    assert.deepEqual(readNumber(typed), [], typed);
  }
  assert.deepEqual(readNumber(`${"1+".repeat(55)}x`), []);
});

test("a shape is read however it is typed", () => {
  for (const typed of [
    "3x4",
    "3×4",
    "3 X 4",
    "(3, 4)",
    "[3,4]",
    "3,4",
    "3 4",
    "3 by 4",
    "torch.Size([3, 4])",
  ]) {
    assert.deepEqual(readShape(typed), [3, 4], typed);
  }
  for (const typed of ["3", "(3,)", "[3]"]) assert.deepEqual(readShape(typed), [3], typed);
  for (const typed of ["scalar", "()", "[ ]"]) assert.deepEqual(readShape(typed), [], typed);
  for (const typed of ["", "0.5", "-3x4", "3x", "n x m"]) assert.equal(readShape(typed), undefined, typed);
});

test("each usual slip at one op gets its own hint", () => {
  assertMarks(ask([use("tanh(z)", -0.6719, 0.5591)]), {
    "-0.376": /^right/,
    "-0.38": /^right/,
    "-0.672 * 0.559": /^right/,
    "-0.4": /^wrong: Multiply .*∂loss\/∂y.*tanh\(z\)/,
    "0.559": /local slope alone/,
    "0.56": /local slope alone/,
    "-0.672": /from above alone/,
    "0.376": /the sign/,
    "-0.113": /multiply, and do not add/,
    "0.8": /value of z/,
    "": /^unreadable/,
    "no idea": /^unreadable/,
  });
});

test("a missed path is named", () => {
  assertMarks(ask([use("z ** 2", 1, 1.6), use("z * x", -0.376, 1.5)]), {
    "1.04": /^right/,
    "1.6": /one path alone, through `z \*\* 2`. z is used twice/,
    "-0.564": /one path alone, through `z \* x`/,
    "2.16": /sign of what `z \* x`/,
    "-0.902": /add, and do not multiply/,
    "7": /^wrong: z is used twice/,
  });
  assertMarks(ask([use("a", 1, 1), use("b", 1, 10), use("c", 1, 100)]), { "101": /missing.*`b`/ });
});

test("a slip within the tolerance is still a slip, unless it makes no difference", () => {
  assertMarks(ask([use("a", 203, 1), use("b", 1, 1)]), { "203": /one path alone/, "204": /^right/ });
  assertMarks(ask([use("z + b", -0.672, 1)]), { "-0.672": /^right/, "-0.671": /^right/ });
});

test("what the rounded numbers on screen lead to is right", () => {
  assertMarks(ask([use("tanh(z)", 1, 0.00134, { byHand: 0.001999 })]), {
    "0.00134": /^right/,
    "0.002": /^right/,
    "0.003": /^wrong/,
  });
  assertMarks(ask([use("a", 1, 1.2345), use("b", 1, -1.2255)]), { "1.23 - 1.23": /^right/, "0.1": /^wrong/ });
});

test("zero, infinity and NaN can be answers", () => {
  assertMarks(ask([use("2 * z", 0, 2)]), {
    "0": /^right/,
    "-0": /^right/,
    "2": /slope alone/,
    "1e-9": /^wrong/,
  });
  assertMarks(ask([use("sqrt(z)", 1, 0, { sent: "inf", slope: "inf" })], { answer: "inf" }), {
    inf: /^right/,
    "-inf": /the sign/,
    "1e30": /^wrong.*finite/,
    "1": /above alone/,
    nan: /^wrong/,
  });
  assertMarks(ask([use("sqrt(z)", 0, 0, { sent: "NaN", slope: "inf" })], { answer: "NaN" }), {
    nan: /^right/,
    inf: /slope alone/,
    "0": /finite/,
  });
  assertMarks(ask([use("2 * z", 1, 2)]), { inf: /^wrong/, nan: /^wrong/ });
});

test("each usual slip in a shape gets its own hint", () => {
  const shaped = (shape: number[], output: number[]) =>
    ask([use("f(z)", 0, 0, { shape: output })], { shape, answer: null });
  assertMarks(shaped([3, 4], [5, 4]), {
    "3x4": /^right/,
    "4x3": /transposed/,
    "5x4": /shape of the output, y/,
    "5x3x4": /sum is missing/,
    "12": /^wrong/,
    "0.5": /^unreadable/,
  });
  assertMarks(shaped([4], [5, 4]), { "5x4": /output, y. A sum is missing/, "1x4": /size 1/ });
});
