import { contentOf } from "../graph/cardContent.ts";
import type { Drawing, PlacedCard } from "../graph/layout.ts";
import { drawPicture } from "../model/picture.ts";
import type { Tape } from "../model/tape.ts";

/**
 * The drawing with another tape's numbers, or undefined unless that has the same cards and links.
 * `owners` stays the same object, which tells the camera that nothing has moved.
 */
export function reuseLayout(drawing: Drawing, tape: Tape, precision: number): Drawing | undefined {
  const { cards: wanted, links, boxes: folds } = drawPicture(tape, drawing.open);
  const cards = new Map<string, PlacedCard>();
  for (const card of wanted) {
    const [placed, content] = [drawing.cards.get(card.id), contentOf(card, tape, precision)];
    if (placed?.height !== content.height || placed.parent !== card.parent) return undefined;
    cards.set(card.id, { ...placed, ...card, ...content, width: placed.width });
  }
  const routes = drawing.routes.flatMap((route) => {
    const link = links[route.key];
    return link?.source === route.source && link.target === route.target ? [{ ...route, ...link }] : [];
  });
  const boxes = drawing.boxes.flatMap((box) => {
    const fold = tape.folds.get(box.fold.id);
    return fold ? [{ ...box, fold }] : [];
  });
  const agree = (...counts: number[]) => new Set(counts).size === 1;
  const same =
    agree(cards.size, drawing.cards.size) &&
    agree(routes.length, drawing.routes.length, links.filter(({ ordering }) => !ordering).length) &&
    agree(boxes.length, drawing.boxes.length, folds.length) &&
    agree(tape.steps.length, drawing.tape.steps.length) &&
    agree(tape.scene.nodes.length, drawing.tape.scene.nodes.length);
  return same ? { ...drawing, tape, cards, routes, boxes } : undefined;
}
