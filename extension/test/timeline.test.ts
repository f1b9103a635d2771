import assert from "node:assert/strict";
import { test } from "node:test";
import { gradientAt } from "../src/viewer/model/moment.ts";
import type { Gradient, Value } from "../src/viewer/model/scene.ts";
import { describeStep, expandRuns } from "../src/viewer/model/timeline.ts";

const steps = expandRuns([
  ["forward", null, 0, 2, 1],
  ["backward", 0, 1, 2, -1],
  ["forward", null, 2, 1, 1],
  ["backward", 1, 2, 3, -1],
]);
const at = (position: number) => ({ position, step: steps[position - 1] });
const valueWith = (...gradients: Gradient[]) => ({ gradients }) as Value;
const arrival = (at: number, preview: number, sum: number) => ({
  at,
  from: "",
  count: 1,
  glance: preview,
  sum,
});
const first = {
  pass: 0,
  seeded: false,
  first: 3,
  last: 4,
  total: 9,
  arrivals: [arrival(3, 1, 1), arrival(4, 2, 3)],
};
const second = { pass: 1, seeded: false, first: 8, last: 8, total: 5, arrivals: [arrival(8, 5, 5)] };

test("forward steps count over the whole tape, and backward steps within their pass", () => {
  const captions = steps.map((step) => describeStep(step, `op${step.op}`, 2));
  assert.equal(captions[3], "2 of 2 · op0 · pass 1 of 2");
  assert.equal(captions[4], "3 of 3 · op2");
  assert.equal(captions[5], "1 of 3 · op2 · pass 2 of 2");
});

test("a gradient is absent, then the sum so far, then the total", () => {
  const shown = [2, 3, 4].map((position) => gradientAt(valueWith(first), at(position))?.preview);
  assert.deepEqual(shown, [undefined, 1, 9]);
});

test("a new pass hides the gradient that it is going to replace, and dims one that it is not", () => {
  assert.equal(gradientAt(valueWith(first, second), at(6)), undefined);
  assert.equal(gradientAt(valueWith(first, second), at(8))?.preview, 5);
  assert.equal(gradientAt(valueWith(first), at(5))?.stale, false);
  assert.equal(gradientAt(valueWith(first), at(6))?.stale, true);
});
