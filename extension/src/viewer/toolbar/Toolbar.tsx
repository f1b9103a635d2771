import { useSignalEffect } from "@preact/signals";
import { useMemo } from "preact/hooks";
import { Slot } from "../features.tsx";
import { textWidth } from "../graph/text.ts";
import type { Tape } from "../model/tape.ts";
import { describeStep, PHASE_NAMES } from "../model/timeline.ts";
import { useViewer } from "../state.ts";
import { IconButton } from "./IconButton.tsx";
import { Scrubber } from "./Scrubber.tsx";

const STEP_MS = 1000;
const SPEEDS = [1, 2, 4, 16, 0.5];

/** A width that any of a tape's captions fits in. */
function longestCaption({ scene }: Tape): number {
  const digits = (count: number) => "0".repeat(String(count).length);
  const ops = digits(scene.opSites.length);
  const passes = scene.passes > 1 ? ` · pass ${digits(scene.passes)} of ${digits(scene.passes)}` : "";
  const names = new Set(["inputs", ...scene.sites.map(({ name }) => name)]);
  return Math.max(
    ...[...names].map((name) => textWidth(`Backward ${ops} of ${ops} · ${name}${passes}`, "caption")),
  );
}

export function Toolbar({ toggleFullScreen }: { toggleFullScreen: () => void }) {
  const state = useViewer();
  const { position, step } = state.moment.value;
  const [atStart, atEnd] = [position === 0, position === state.end];
  const speed = state.speed.value;
  const phase = step ? PHASE_NAMES[step.phase] : "Start";
  const rest = step
    ? describeStep(step, state.tape.site(step.op).name, state.tape.scene.passes)
    : `· ${state.end ? "inputs" : "no ops"}`;

  const longest = useMemo(() => longestCaption(state.tape), [state.tape]);

  useSignalEffect(() => {
    if (!state.playing.value) return;
    const next = state.position.value + 1;
    const timer = setTimeout(
      () => (next < state.end ? state.advanceTo(next) : state.goTo(next)),
      STEP_MS / state.speed.value,
    );
    return () => clearTimeout(timer);
  });

  return (
    <div class="nbt-toolbar">
      <div class="nbt-transport">
        <IconButton icon="start" name="Go to start" hint="Home" spent={atStart} act={() => state.goTo(0)} />
        <IconButton
          icon="back"
          name="Step back"
          hint="←"
          spent={atStart}
          act={() => state.goTo(position - 1)}
        />
        <IconButton
          icon={state.playing.value ? "pause" : "play"}
          name={state.playing.value ? "Pause" : "Play"}
          hint="Space"
          act={() => state.togglePlaying()}
        />
        <IconButton
          icon="forward"
          name="Step forward"
          hint="→"
          spent={atEnd}
          act={() => state.goTo(position + 1)}
        />
        <IconButton icon="end" name="Go to end" hint="End" spent={atEnd} act={() => state.goTo(state.end)} />
      </div>
      <Scrubber caption={`${phase} ${rest}`} />
      <div class="nbt-caption" role="status" data-phase={step?.phase} style={{ "--longest": `${longest}px` }}>
        <strong>{phase}</strong> {rest}
      </div>
      <div class="nbt-tools">
        <Slot at="Tool" />
        <button
          type="button"
          class="nbt-button nbt-speed"
          aria-label={`Speed ${speed}×`}
          title="Speed"
          onClick={() => {
            state.speed.value = SPEEDS[SPEEDS.indexOf(speed) + 1] ?? 1;
          }}
        >
          {speed}×
        </button>
        <IconButton
          icon={state.fullScreen.value ? "shrink" : "expand"}
          name={state.fullScreen.value ? "Leave full screen" : "Full screen"}
          act={toggleFullScreen}
        />
      </div>
    </div>
  );
}
