import { useSignalEffect } from "@preact/signals";
import { useMemo } from "preact/hooks";
import { FeatureSlot } from "../features.tsx";
import { useViewer } from "../state.ts";
import { captionOf, longestCaption } from "./caption.ts";
import { IconButton } from "./IconButton.tsx";
import { Scrubber } from "./Scrubber.tsx";

const STEP_MS = 1000;
const SPEEDS = [1, 2, 4, 16, 0.5];

export function Toolbar({ toggleFullScreen }: { toggleFullScreen: () => void }) {
  const state = useViewer();
  const { position, step } = state.moment.value;
  const [atStart, atEnd] = [position === 0, position === state.furthest && !state.program.isLive];
  const speed = state.speed.value;
  const [phase, rest] = captionOf(state);
  const isMoving = state.playing.value || state.program.isRunning;
  const longest = useMemo(() => longestCaption(state.tape), [state.tape]);

  useSignalEffect(() => {
    if (!state.playing.value) return;
    const next = state.position.value + 1;
    const timer = setTimeout(() => state.playTo(next), STEP_MS / state.speed.value);
    return () => clearTimeout(timer);
  });

  return (
    <div class="nbt-toolbar">
      <div class="nbt-transport">
        <IconButton icon="start" name="Go to start" hint="Home" spent={atStart} act={() => state.goTo(0)} />
        <IconButton icon="back" name="Step back" hint="←" spent={atStart} act={() => state.stepBy(-1)} />
        <IconButton
          icon={isMoving ? "pause" : "play"}
          name={isMoving ? "Pause" : "Play"}
          hint="Space"
          act={() => state.togglePlaying()}
        />
        <IconButton icon="forward" name="Step forward" hint="→" spent={atEnd} act={() => state.stepBy(1)} />
        <IconButton icon="end" name="Go to end" hint="End" spent={atEnd} act={() => state.goToEnd()} />
      </div>
      <Scrubber caption={`${phase} ${rest}`} />
      <div class="nbt-caption" role="status" data-phase={step?.phase} style={{ "--longest": `${longest}px` }}>
        <strong>{phase}</strong> {rest}
      </div>
      <div class="nbt-tools">
        <FeatureSlot at="Tool" />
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
