/** Loads the viewer while a notebook's kernel imports nbtensor, so that its first tape is drawn sooner. */

import type { JupyterFrontEndPlugin } from "@jupyterlab/application";
import { NotebookActions } from "@jupyterlab/notebook";
import { prepared } from "../prepared.ts";

export const prepare: JupyterFrontEndPlugin<void> = {
  id: "nbtensor:prepare",
  description: "Loads the viewer as soon as a cell that mentions nbtensor is run.",
  autoStart: true,
  activate() {
    NotebookActions.executionScheduled.connect((_, { cell }) => {
      if (prepared.has(BUILD) || !cell.model.sharedModel.getSource().includes("nbtensor")) return;
      const widget = import("../widget.ts");
      prepared.set(BUILD, widget);
      widget.then(({ warmUp }) => warmUp()).catch(() => prepared.delete(BUILD));
    });
  },
};
