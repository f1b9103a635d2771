import { useMemo } from "preact/hooks";
import type { Phase } from "../model/scene.ts";
import type { Step } from "../model/timeline.ts";
import { useViewer } from "../state.ts";

const MAX_SEGMENTS = 48;
const MAX_BANDS = 240;

/** A segment for each step or, on a long tape, for each stretch of one phase that is wide enough to see. */
function segmentsOf(steps: Step[]): { phase: Phase; length: number }[] {
  const segments: { phase: Phase; length: number }[] = [];
  for (const { phase } of steps) {
    const last = steps.length > MAX_SEGMENTS ? segments.at(-1) : undefined;
    if (last && (last.phase === phase || last.length < steps.length / MAX_BANDS)) last.length++;
    else segments.push({ phase, length: 1 });
  }
  return segments;
}

export function Scrubber({ caption }: { caption: string }) {
  const state = useViewer();
  const { steps } = state.tape;
  const position = state.position.value;
  // Drawn twice, faint and in full, so that a step only moves the edge between the two.
  const segments = () => [
    <i key="start" />,
    ...segmentsOf(steps).map(({ phase, length }, i) => (
      <i key={i} data-phase={phase} style={{ flexGrow: length }} />
    )),
  ];
  const [ahead, done] = useMemo(() => [segments(), segments()], [steps]);
  return (
    <div
      class="nbt-timeline"
      data-dense={steps.length > MAX_SEGMENTS}
      style={{ "--slots": steps.length + 1, "--position": position }}
    >
      <div class="nbt-segments nbt-ahead">{ahead}</div>
      <div class="nbt-segments nbt-done">{done}</div>
      <input
        class="nbt-scrubber"
        type="range"
        aria-label="Timeline"
        aria-valuetext={caption}
        min={0}
        max={steps.length}
        value={position}
        onInput={({ currentTarget }) => {
          state.goTo(currentTarget.valueAsNumber);
          // Put the thumb back if a quiz refused the move. The position is unchanged, so no render would.
          currentTarget.valueAsNumber = state.position.value;
        }}
      />
      <div class="nbt-playhead" />
    </div>
  );
}
