import { focusViewer } from "../focus.ts";
import { useViewer } from "../state.ts";
import type { Frame } from "./locate.ts";

interface Props {
  /** From the user's own call to the op's line. */
  frames: Frame[];
  level: number;
  choose(level: number): void;
}

/** Moves the source pane between the user's call and the library code that it ran. */
export function CallStack({ frames, level, choose }: Props) {
  const { excerpts } = useViewer().tape.scene;
  const isDeepest = level === frames.length - 1;
  return (
    <nav class="nbt-calls" aria-label="Call stack">
      <select
        aria-label="Frame"
        value={level}
        onChange={(event) => choose(Number(event.currentTarget.value))}
      >
        {frames.map(({ span, function: name }, i) => (
          <option key={i} value={i}>
            {i ? `${baseName(excerpts[span.excerpt]?.file ?? "")}:${span.start[0]} · ${name}` : "Your code"}
          </option>
        ))}
      </select>
      <button
        type="button"
        class="nbt-link"
        onClick={(event) => {
          focusViewer(event.currentTarget);
          choose(isDeepest ? 0 : frames.length - 1);
        }}
      >
        {isDeepest ? "Up to your code" : "Down to the op"}
      </button>
    </nav>
  );
}

export function baseName(file: string): string {
  return file.split(/[\\/]/).at(-1) ?? "";
}
