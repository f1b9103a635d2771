/**
 * Keeps each tape's saved copy up to date. JupyterLab applies a kernel's update only to an output that it saw
 * being displayed, so after a reload, or after a cell was moved, later changes would not be saved.
 */

import type { JupyterFrontEndPlugin } from "@jupyterlab/application";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import type { OutputArea } from "@jupyterlab/outputarea";
import { KernelMessage } from "@jupyterlab/services";
import { MIME } from "../saved/bundle.ts";

const widgetIn = (metadata: object): string | undefined => Object(metadata)[MIME]?.widget?.model_id;

function apply({ model }: NotebookPanel, { content }: KernelMessage.IUpdateDisplayDataMsg): void {
  const { data, metadata } = content;
  const widget = widgetIn(metadata);
  if (widget === undefined) return;
  for (const cell of model?.cells ?? []) {
    const { outputs } = cell as { outputs?: OutputArea["model"] };
    for (let index = 0; outputs && index < outputs.length; index++) {
      const output = outputs.get(index);
      if (widgetIn(output.metadata) === widget && JSON.stringify(output.data) !== JSON.stringify(data))
        outputs.set(index, { output_type: "display_data", data, metadata });
    }
  }
}

export const updates: JupyterFrontEndPlugin<void> = {
  id: "nbtensor:updates",
  description: "Saves what changes in a viewer after the page was reloaded.",
  autoStart: true,
  requires: [INotebookTracker],
  activate(_, notebooks: INotebookTracker) {
    notebooks.widgetAdded.connect((_, panel) => {
      panel.sessionContext.iopubMessage.connect((_, message) => {
        if (KernelMessage.isUpdateDisplayDataMsg(message)) apply(panel, message);
      }, panel);
    });
  },
};
