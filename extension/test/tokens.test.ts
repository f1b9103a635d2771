import assert from "node:assert/strict";
import { test } from "node:test";
import { sliceTokens, tokenise } from "../src/viewer/source/tokens.ts";

test("columns count code points, as Python's do", () => {
  const [, line = []] = tokenise(["# 🙂", 'y = d["🙂🙂"] * 2']);
  const text = (start: number, end: number) =>
    sliceTokens(line, start, end)
      .map((token) => token.text)
      .join("");
  assert.equal(text(4, 11), 'd["🙂🙂"]');
  assert.equal(text(8, 9), "🙂");
  assert.deepEqual(line.at(-1), { text: "2", kind: "number", column: 14 });
});

test("a string that spans lines is a string on each", () => {
  const kinds = tokenise(['s = """a', "if", 'b"""', "if s: pass"]).map((line) => line[0]?.kind);
  assert.deepEqual(kinds, ["name", "string", "string", "keyword"]);
});
