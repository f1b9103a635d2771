import assert from "node:assert/strict";
import { test } from "node:test";
import { formatNumber, formatSum, toReal } from "../src/viewer/model/format.ts";

test("a number has so many significant digits, and no trailing zeros", () => {
  const cases: [number, number, string][] = [
    [-0.375618, 3, "-0.376"],
    [0.800000011920929, 3, "0.8"],
    [0.800000011920929, 9, "0.800000012"],
    [0.99996, 3, "1"],
    [-0, 3, "0"],
    [0.000012345, 3, "1.23e-5"],
    [1e-10, 3, "1e-10"],
    [1e20, 1, "1e20"],
    [1.5e30, 3, "1.5e30"],
  ];
  for (const [number, precision, text] of cases) assert.equal(formatNumber(number, precision), text);
});

test("the digits before the point are never replaced by zeros", () => {
  assert.equal(formatNumber(1234.4, 3), "1234");
  assert.equal(formatNumber(1234567, 3), "1.23e6");
});

test("booleans, complex numbers and faults read as in Python", () => {
  assert.equal(formatNumber(true, 3), "True");
  assert.equal(formatNumber([1.5, -2], 3), "1.5-2j");
  assert.equal(formatNumber([0, "NaN"], 3), "0+NaNj");
  assert.deepEqual([toReal("-inf"), toReal("NaN"), toReal([3, 4])], [-Infinity, Number.NaN, 5]);
});

test("a negative term is subtracted, unless only its real part is negative", () => {
  assert.equal(formatSum(["-1", "2", "-3"]), "-1 + 2 − 3");
  assert.equal(formatSum(["1+0j", "-1+2j"]), "1+0j + -1+2j");
});
