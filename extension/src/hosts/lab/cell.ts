/** The command that puts the current cell under `%%tape`. lab/schema/cell.json gives it a toolbar button. */

import type { JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import { icon } from "./icon.ts";

const COMMAND = "nbtensor:tape-cell";
const LOAD = "%load_ext nbtensor";

function putUnderTape({ content, model, sessionContext }: NotebookPanel): void {
  const { activeCell, activeCellIndex } = content;
  if (!model || activeCell?.model.type !== "code") return;
  const { sharedModel } = activeCell.model;
  if (!/^\s*%%tape\b/.test(sharedModel.getSource())) sharedModel.updateSource(0, 0, "%%tape\n");

  // Add a `%load_ext` cell if none is above. Otherwise Run All would fail in a new kernel.
  const above = model.sharedModel.cells.slice(0, activeCellIndex).filter((one) => one.cell_type === "code");
  if (!above.some((one) => /^\s*%(re)?load_ext\s+nbtensor\b/m.test(one.getSource()))) {
    model.sharedModel.insertCell(activeCellIndex, {
      cell_type: "code",
      source: LOAD,
      metadata: { trusted: true },
    });
    content.activeCellIndex = activeCellIndex + 1;
  }
  // Unlike the magic, this prints nothing if it is loaded already.
  const code = 'get_ipython().extension_manager.load_extension("nbtensor")';
  sessionContext.session?.kernel?.requestExecute({ code, silent: true, stop_on_error: false });
  content.activate();
}

export const cell: JupyterFrontEndPlugin<void> = {
  id: "nbtensor:cell",
  description: "Puts a cell under %%tape.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette],
  activate(app, notebooks: INotebookTracker, palette: ICommandPalette | null) {
    const isCode = () => notebooks.activeCell?.model.type === "code";
    app.commands.addCommand(COMMAND, {
      label: "Record This Cell with %%tape",
      caption: "Record this cell with %%tape",
      icon,
      isEnabled: isCode,
      isVisible: isCode,
      execute: () => notebooks.currentWidget && putUnderTape(notebooks.currentWidget),
    });
    notebooks.activeCellChanged.connect(() => app.commands.notifyCommandChanged(COMMAND));
    palette?.addItem({ command: COMMAND, category: "nbtensor" });
  },
};
