/** Shares the viewer's code with widgets. It loads while the kernel imports nbtensor, to save time. */

import type { JupyterFrontEndPlugin } from "@jupyterlab/application";
import { NotebookActions } from "@jupyterlab/notebook";
import { prepared } from "../prepared.ts";

export const prepare: JupyterFrontEndPlugin<void> = {
  id: "nbtensor:prepare",
  description: "Loads the viewer as soon as a cell that mentions nbtensor is run.",
  autoStart: true,
  activate() {
    const load = () => import("../widget.ts");
    prepared.set(BUILD, load);
    let isWarm = false;
    NotebookActions.executionScheduled.connect((_, { cell }) => {
      if (isWarm || !cell.model.sharedModel.getSource().includes("nbtensor")) return;
      isWarm = true;
      load().then(({ warmUp }) => warmUp(), console.warn);
    });
  },
};
