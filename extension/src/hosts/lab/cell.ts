/** The command that adds `%%tape` to the current cell, or removes it. lab/schema/cell.json has its button. */

import type { JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import { icon } from "./icon.ts";

const COMMAND = "nbtensor:tape-cell";
const LOAD = "%load_ext nbtensor";
const MAGIC = /^\s*%%tape\b.*\n?/;

function toggleTape(notebook: NotebookPanel): void {
  const { activeCell } = notebook.content;
  if (activeCell?.model.type !== "code") return;
  const { sharedModel } = activeCell.model;
  const magic = sharedModel.getSource().match(MAGIC)?.[0];
  sharedModel.updateSource(0, magic?.length ?? 0, magic ? "" : "%%tape\n");
  if (!magic) loadMagic(notebook);
  // The button takes the focus once this returns, and Shift+Enter would then press it again.
  queueMicrotask(() => activeCell.editor?.focus());
}

function loadMagic({ content, model, sessionContext }: NotebookPanel): void {
  const { activeCellIndex } = content;
  if (!model) return;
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
}

export const cell: JupyterFrontEndPlugin<void> = {
  id: "nbtensor:cell",
  description: "Adds %%tape to a cell, or removes it.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette],
  activate(app, notebooks: INotebookTracker, palette: ICommandPalette | null) {
    const isCode = () => notebooks.activeCell?.model.type === "code";
    app.commands.addCommand(COMMAND, {
      label: "Record This Cell with %%tape",
      caption: "Add %%tape to this cell, or remove it",
      icon,
      isEnabled: isCode,
      isVisible: isCode,
      execute: () => notebooks.currentWidget && toggleTape(notebooks.currentWidget),
    });
    notebooks.activeCellChanged.connect(() => app.commands.notifyCommandChanged(COMMAND));
    palette?.addItem({ command: COMMAND, category: "nbtensor" });
  },
};
