import assert from "node:assert/strict";
import { test } from "node:test";
import { bandsOf, type Span } from "../src/viewer/graph/bands.ts";

const view = { x: 1000, width: 4000, scale: 0.25 };
const laidOut = (spans: Span[], rows = 9) =>
  bandsOf(spans, view, rows).map(({ row, left, width }) => [row, left, width]);

test("a band is cut to the view, and one that is outside it or holds no word is left out", () => {
  const spans = [
    { x: 0, width: 9000, depth: 0 },
    { x: 100, width: 800, depth: 1 },
    { x: 2000, width: 400, depth: 1 },
    { x: 2100, width: 100, depth: 2 },
  ];
  assert.deepEqual(laidOut(spans), [
    [0, 0, 998],
    [1, 250, 98],
  ]);
});

test("the outermost depths are left out when rows are short", () => {
  const spans = [0, 1, 2].map((depth) => ({ x: 1000 + 400 * depth, width: 2000 - 800 * depth, depth }));
  assert.deepEqual(laidOut(spans, 2), [
    [0, 100, 298],
    [1, 200, 98],
  ]);
});

test("of parallel branches, only the wider gets a band", () => {
  const spans = [
    { x: 1000, width: 400, depth: 0 },
    { x: 1200, width: 800, depth: 0 },
    { x: 2000, width: 400, depth: 0 },
  ];
  assert.deepEqual(laidOut(spans), [
    [0, 50, 198],
    [0, 250, 98],
  ]);
});
