import { useViewer } from "../state.ts";

/** Lies over a line's number. The Tab key skips it, since a file has many lines. */
export function Gutter({ file, line }: { file: string; line: number }) {
  const { program } = useViewer();
  if (!program.isLive) return null;
  const present = program.breakpoints.filter((one) => one.line === line && (one.file ?? file) === file);
  return (
    <button
      type="button"
      class="nbt-gutter"
      tabIndex={-1}
      aria-label={`Break at line ${line}`}
      title={`Break at line ${line}`}
      aria-pressed={present.length > 0}
      onClick={(event) => {
        event.stopPropagation();
        program.toggle(present, { file, line });
      }}
    />
  );
}
