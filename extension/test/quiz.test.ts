import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { mark, meaningOf, roundsTo } from "../src/viewer/quiz/marking.ts";
import type { Question, Use } from "../src/viewer/quiz/question.ts";
import { readNumber, readShape } from "../src/viewer/quiz/typed.ts";

function use(call: string, above: number, slope: number, more: Partial<Use> = {}): Use {
  const named = { op: 0, call, name: "y", gradient: "∂loss/∂y", shape: [] };
  return { ...named, above, slope, sent: above * slope, ...more };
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
    "-0.4": /two significant digits/,
    "-0.377": /very near/,
    "-0.380": /very near/,
    "-0.45": /^wrong: Multiply .*∂loss\/∂y.*tanh\(z\)/,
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

test("a slip that is near the answer is still a slip, unless it makes no difference", () => {
  assertMarks(ask([use("a", 203, 1), use("b", 1, 1)]), { "203": /one path alone/, "204": /^right/ });
  assertMarks(ask([use("z + b", -0.672, 1)]), { "-0.672": /^right/, "-0.671": /very near/ });
});

test("what the rounded numbers on screen lead to is right", () => {
  const cases = { "0.00134": /^right/, "0.002": /^right/, "1 - 0.999 * 0.999": /^right/, "0.003": /^wrong/ };
  assertMarks(ask([use("tanh(z)", 1, 0.00134)], { accepted: [0.00134, 0.001999], tolerance: 1e-7 }), cases);
  // A quiz that was saved with no list of right answers.
  assertMarks(ask([use("tanh(z)", 1, 0.00134, { byHand: 0.001999 })]), cases);
});

test("paths that cancel excuse no wrong answer", () => {
  assertMarks(ask([use("a", 1, 101), use("b", -1, 100)]), { "1": /^right/, "3": /^wrong/, "0": /^slip/ });
  assertMarks(ask([use("a", 1, 100.5), use("b", -1, 100)]), { ".5": /^right/, "0": /^slip/, "1": /^wrong/ });
});

test("the rule gives the verdicts that tape.check is held to", () => {
  const file = new URL("../../tests/checks/marking.json", import.meta.url);
  for (const { typed, digits, gradient, right } of JSON.parse(readFileSync(file, "utf8"))) {
    const [parsed] = readNumber(typed);
    assert.ok(parsed);
    assert.deepEqual([parsed.digits, roundsTo(parsed, gradient, 0)], [digits, right], typed);
  }
});

test("any rounding to two digits or more is right, and another last digit is not", () => {
  let seed = 1;
  const draw = () => {
    seed = (seed * 48271) % 2147483647;
    return seed / 2147483647;
  };
  for (let i = 0; i < 500; i++) {
    const answer = (draw() < 0.5 ? -1 : 1) * 10 ** (24 * draw() - 12);
    const question = ask([use("f(z)", 1, answer)], { accepted: [answer] });
    const isRight = (typed: string) => mark(question, typed).verdict === "right";
    for (const digits of [2, 3, 4, 6]) {
      for (const typed of [answer.toPrecision(digits), answer.toExponential(digits - 1)]) {
        assert.ok(isRight(typed), `${typed} for ${answer}`);
      }
    }
    const unit = Math.sign(answer) * 10 ** (Math.floor(Math.log10(Math.abs(answer))) - 2);
    for (const slip of [0, -answer, 10 * answer, answer - 2 * unit]) {
      assert.ok(!isRight(slip.toExponential(2)), `${slip} for ${answer}`);
    }
  }
});

test("one answer is one try, however it is written", () => {
  const meanings = (...typed: string[]) => new Set(typed.map((one) => meaningOf(ask([]), one))).size;
  assert.equal(meanings("1.5", "1.50", "3/2", "1,5", "15e-1", " +1.5"), 1);
  assert.equal(meanings("0.3", "0.1 + 0.2"), 1);
  assert.equal(meanings("0", "-0.0"), 1);
  assert.equal(meanings("1.5", "1.51", "-1.5"), 3);
});

test("a missed time step and the slips in an element's sum are named", () => {
  const turns = [3, 2, 1].map((t) => use("h @ W", 1, 2 ** t + 0.5, { turn: ` in turn ${t}` }));
  assertMarks(ask(turns), { "11": /missing.* in turn 2/, "8.5": /add what .* turn 2 and .* turn 1 send/ });
  const element = { element: [0, 1], products: [1, 20, 300], transposed: 55 };
  assertMarks(ask([use("x @ z", 1, 321, { above: null, slope: null })], element), {
    "321": /^right/,
    "55": /transposed element/,
    "20": /one product alone/,
    "301": /product is missing/,
    "7": /^wrong: For each element of `y`/,
  });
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
