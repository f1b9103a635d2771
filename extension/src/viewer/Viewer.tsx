import { useEffect, useRef, useState } from "preact/hooks";
import { FeatureSlot } from "./features.tsx";
import { Graph } from "./graph/Graph.tsx";
import { Inspector } from "./inspector/Inspector.tsx";
import { handleKey } from "./keys.ts";
import { SourcePane } from "./source/SourcePane.tsx";
import { useViewer } from "./state.ts";
import { Toolbar } from "./toolbar/Toolbar.tsx";

export function Viewer() {
  const state = useViewer();
  const root = useRef<HTMLDivElement>(null);
  const { scene, hasTensors } = state.tape;
  // The panes are taller for tensors, and for an explanation of two terms and their sum, as `x * x` has.
  const isTall = hasTensors || Object.values(scene.accounts).some(({ parts }) => parts.length > 2);

  // The panes fill in once the graph is on screen, since their maths and heat maps take longer than it does.
  const [isGraphShown, setGraphShown] = useState(false);
  useEffect(() => setGraphShown(true), []);

  useEffect(() => {
    const follow = () => {
      // In a shadow root, the document's `fullscreenElement` is the root's host.
      state.fullScreen.value = root.current?.matches(":fullscreen") ?? false;
    };
    document.addEventListener("fullscreenchange", follow);
    return () => document.removeEventListener("fullscreenchange", follow);
  }, [state]);

  const toggleFullScreen = () => {
    const change = state.fullScreen.value ? document.exitFullscreen() : root.current?.requestFullscreen();
    change?.catch(() => {
      state.statusMessage.value = "This page does not allow full screen.";
    });
  };

  return (
    // biome-ignore lint/a11y/useSemanticElements: a fieldset is for forms
    <div
      ref={root}
      class="nbtensor"
      role="group"
      aria-label="Gradient tape"
      // biome-ignore lint/a11y/noNoninteractiveTabindex: the arrow keys work wherever it was clicked
      tabIndex={0}
      onKeyDown={(event) => handleKey(state, event)}
    >
      <Toolbar toggleFullScreen={toggleFullScreen} />
      <FeatureSlot at="Bar" />
      <Graph />
      <FeatureSlot at="Notice" />
      {scene.errors.map((error) => (
        <p key={error} class="nbt-notice nbt-error">
          {error}
        </p>
      ))}
      {scene.notes.map((note) => (
        <p key={note} class="nbt-notice">
          {note.split("`").map((part, i) => (i % 2 ? <code key={part}>{part}</code> : part))}
        </p>
      ))}
      {(scene.opSites.length > 0 || state.program.isLive) && (
        <div class="nbt-panes" data-tall={isTall}>
          {isGraphShown && scene.excerpts.length > 0 && <SourcePane />}
          {isGraphShown && <Inspector />}
        </div>
      )}
    </div>
  );
}
