import { formatNumber } from "../model/format.ts";
import type { Role, Scalar } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { tokenText } from "./framing.ts";
import { cssColour, normalise } from "./heat.ts";

interface Props {
  tokens: string[];
  /** One for each token. Without them, the text has no colour. */
  numbers?: Scalar[];
  of: Role;
  point?: (position: number | undefined) => void;
}

/** Faint enough that the letters on it keep their contrast in both themes. */
const TINT = 0.6;

/** A text as itself, with each token coloured by its number. */
export function TokenText({ tokens, numbers, of, point }: Props) {
  const { precision } = useViewer();
  const levels = numbers && normalise(numbers);
  // Most tokenizers mark the spaces. The others mark a token that continues a word, or have whole words.
  const marksSpaces = tokens.some((token) => /^[Ġ▁\s]/.test(token));
  return (
    <p class="nbt-text" onPointerLeave={() => point?.(undefined)}>
      {tokens.map((token, at) => {
        const text = tokenText(token);
        const startsWord = marksSpaces ? text.startsWith(" ") : !/^##./.test(text);
        return (
          <>
            {startsWord ? " " : <wbr />}
            <span
              title={numbers && formatNumber(numbers[at] ?? "", precision)}
              style={levels && { background: cssColour(levels[at] ?? 0, of, TINT) }}
              onPointerEnter={() => point?.(at)}
            >
              {(marksSpaces ? text : text.replace(/^##(?=.)/, "")).trim() || "␣"}
            </span>
          </>
        );
      })}
    </p>
  );
}
