import { highlightTree, tagHighlighter, tags } from "@lezer/highlight";
import { parser } from "@lezer/python";

/** `column` counts code points, as Python's positions do. */
export interface Token {
  text: string;
  kind: string;
  column: number;
}

const highlighter = tagHighlighter([
  { tag: [tags.keyword, tags.bool, tags.null], class: "keyword" },
  { tag: tags.number, class: "number" },
  { tag: [tags.string, tags.escape], class: "string" },
  { tag: tags.comment, class: "comment" },
  { tag: tags.variableName, class: "name" },
  { tag: tags.propertyName, class: "attribute" },
]);

/** Each line's tokens. What is neither word nor literal comes a character at a time, to be clicked on. */
export function tokenise(lines: string[]): Token[][] {
  const code = lines.join("\n");
  const kinds = new Array<string>(code.length).fill("");
  highlightTree(parser.parse(code), highlighter, (from, to, kind) => kinds.fill(kind, from, to));
  let offset = 0;
  return lines.map((line) => {
    const tokens: Token[] = [];
    Array.from(line).forEach((character, column) => {
      const kind = kinds[offset] ?? "";
      const last = tokens.at(-1);
      const continues = kind ? last?.kind === kind : character === " " && last?.text.trim() === "";
      if (last && continues) last.text += character;
      else tokens.push({ text: character, kind, column });
      offset += character.length;
    });
    offset += 1;
    return tokens;
  });
}

/** The parts of `tokens` from column `start` up to `end`. */
export function sliceTokens(tokens: Token[], start: number, end: number): Token[] {
  return tokens.flatMap(({ text, kind, column }) => {
    const part = Array.from(text).slice(Math.max(start - column, 0), Math.max(end - column, 0));
    return part.length ? [{ text: part.join(""), kind, column: Math.max(column, start) }] : [];
  });
}
