/** The viewer. It knows nothing of Jupyter: a host hands it a scene, and answers its requests. */

import { render } from "preact";
import { startElk } from "./graph/elk.ts";
import { layOut } from "./graph/layout.ts";
import type { Host, Options } from "./model/host.ts";
import type { Scene } from "./model/scene.ts";
import { Tape } from "./model/tape.ts";
import { messageOf, StateContext, ViewerState } from "./state.ts";
import { installStyles, installStylesAround } from "./styles/install.ts";
import { Viewer } from "./Viewer.tsx";
import { experiments } from "./whatif/experiment.ts";

export type { Host, Options, Scene };

export interface MountedViewer {
  show(scene: Scene): void;
  goTo(step: number): void;
  /** Calls the listener each time the timeline moves. */
  onStep(listener: (step: number) => void): void;
  unmount(): void;
}

/** Starts the layout worker and loads the fonts, which a page's first drawing must wait for. */
export function warmUp(): Promise<unknown> {
  startElk();
  return installStyles();
}

export function mount(element: HTMLElement, scene: Scene, host: Host, options: Options): MountedViewer {
  let mounted = true;
  const draw = (content: Parameters<typeof render>[0]) => mounted && render(content, element);

  async function start(): Promise<ViewerState> {
    await warmUp();
    const drawing = await layOut(new Tape(scene), new Set(scene.open), options.precision);
    // A host may attach the element only after it has asked for the viewer, so this comes last.
    installStylesAround(element);
    const state = new ViewerState(drawing, host, options);
    draw(
      <StateContext.Provider value={state}>
        <Viewer />
      </StateContext.Provider>,
    );
    return state;
  }

  const started = start();
  draw(<p class="nbt-placeholder">Drawing the tape…</p>);
  started.catch((error) =>
    draw(<p class="nbt-placeholder">The tape could not be drawn: {messageOf(error)}</p>),
  );
  const whenStarted = (act: (state: ViewerState) => unknown) => void started.then(act, () => {});
  return {
    show: (next) => whenStarted((state) => experiments.of(state).startOver(next)),
    goTo: (step) => whenStarted((state) => state.goTo(step)),
    onStep: (listener) =>
      whenStarted(({ position }) => {
        let last = position.peek();
        position.subscribe((step) => {
          if (step !== last) listener(step);
          last = step;
        });
      }),
    unmount() {
      draw(null);
      mounted = false;
    },
  };
}
