/** The viewer draws what renderers.json says. tests/export/test_renderers.py explains and renews it. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { readingAt } from "../src/viewer/model/moment.ts";
import { type Card, drawPicture, type Link, type Picture } from "../src/viewer/model/picture.ts";
import type { Scene, Value } from "../src/viewer/model/scene.ts";
import { Tape } from "../src/viewer/model/tape.ts";

/** By role, then by each position where what a card shows changes. */
type Numbers = Record<string, Record<number, unknown>>;

interface Case {
  pictures: { open: string[]; cards: string[]; links: string[] }[];
  numbers: Record<string, Numbers>;
  scene: Scene;
}

const FILE = new URL("../../tests/export/renderers.json", import.meta.url);
const CASES: Record<string, Case> = JSON.parse(readFileSync(FILE, "utf8"));

function describePicture(tape: Tape, { cards, links }: Picture): string[][] {
  const name = (id?: string): string => {
    const card = cards.find((card) => card.id === id);
    const user = links.find(({ source }) => source === id)?.target;
    return card?.item.title + (card?.copy ? ` for ${name(user)}` : "");
  };
  const describeCard = ({ id, item, at, parent, under }: Card) => {
    const shown = tape.value(item.values[0] ?? -1).name;
    return (
      `${name(id)} at ${at}` +
      (shown === item.title ? "" : `, shows ${shown}`) +
      (parent ? `, in ${tape.folds.get(parent)?.title}` : "") +
      (under ? `, under ${name(under)}` : "")
    );
  };
  const describeLink = ({ source, target, carries, at }: Link) =>
    `${name(source)} ${carries ? "→" : "⇢"} ${name(target)} at ${at}`;
  return [cards.map(describeCard).sort(), links.map(describeLink).sort()];
}

function describeNumbers(tape: Tape, value: Value): Numbers {
  const changes: Numbers = {};
  for (const role of ["data", "tangent", "gradient"] as const) {
    let before: unknown = null;
    for (let position = 0; position <= tape.steps.length; position++) {
      const moment = { position, step: tape.steps[position - 1] };
      const { preview, partial, stale } = readingAt(value, role, tape, moment);
      const numbers = preview && "numbers" in preview ? preview.numbers : null;
      const now = partial ? { partial: numbers } : stale ? { stale: numbers } : numbers;
      if (JSON.stringify(now) !== JSON.stringify(before))
        changes[role] = { ...changes[role], [position]: now };
      before = now;
    }
  }
  return changes;
}

for (const [program, { pictures, numbers, scene }] of Object.entries(CASES)) {
  test(`the viewer has these cards, links and numbers: ${program}`, () => {
    const tape = new Tape(scene);
    for (const { open, cards, links } of pictures) {
      const ids = scene.folds.filter(({ title }) => open.includes(title)).map(({ id }) => id);
      const picture = drawPicture(tape, new Set(ids));
      assert.deepEqual(describePicture(tape, picture), [cards.toSorted(), links.toSorted()]);
      for (const value of picture.cards.flatMap(({ item }) =>
        item.values.map((index) => tape.value(index)),
      )) {
        assert.deepEqual(describeNumbers(tape, value), numbers[value.name], value.name);
      }
    }
  });
}
