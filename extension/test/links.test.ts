import assert from "node:assert/strict";
import { test } from "node:test";
import { linked } from "../src/viewer/chain/links.ts";
import type { Panel } from "../src/viewer/model/explanation.ts";

const panel = (shape: number[], more: Partial<Panel> = {}): Panel => ({
  label: "",
  of: "gradient",
  shape,
  glance: { missing: "" },
  ...more,
});

test("an element of a broadcast argument is linked to all that were summed into it", () => {
  const row = [panel([2, 3]), "Σ axis 0", panel([3])];
  assert.deepEqual(linked(row, { at: 2, element: 1 }, 0), [1, 4]);
  assert.deepEqual(linked(row, { at: 0, element: 5 }, 2), [2]);
});

test("an op's dependencies link its result and its input both ways", () => {
  const row = [panel([2], { value: 7 }), "→", panel([3], { value: 4 })];
  const dependencies = {
    4: [
      [0, 1],
      [1, 2],
    ],
  };
  assert.deepEqual(linked(row, { at: 0, element: 1 }, 2, dependencies), [1, 2]);
  assert.deepEqual(linked(row, { at: 2, element: 1 }, 0, dependencies), [0, 1]);
});

test("nothing is marked in a panel that draws only part of its tensor", () => {
  assert.deepEqual(
    linked([panel([99], { part: "one corner" }), "=", panel([99])], { at: 2, element: 0 }, 0),
    [],
  );
});
