/** Opens `.nbtape` files. A kernel starts only for what the file's bundle had no room for. */

import { ILayoutRestorer, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { WidgetTracker } from "@jupyterlab/apputils";
import { PathExt } from "@jupyterlab/coreutils";
import {
  ABCWidgetFactory,
  Base64ModelFactory,
  type DocumentRegistry,
  DocumentWidget,
} from "@jupyterlab/docregistry";
import { type Contents, ServerConnection } from "@jupyterlab/services";
import { Panel } from "@lumino/widgets";
import { FileKernel } from "./FileKernel.ts";
import { icon } from "./icon.ts";
import { SavedView } from "./SavedView.ts";

const [TYPE, FACTORY] = ["nbtape", "Tape viewer"];
const SAVE_NOTHING = "nbtensor:save-nothing";
const POLL_MS = 2000;

/** Has no file format, so that JupyterLab does not load the file. A tape may be gigabytes. */
class UnloadedModelFactory extends Base64ModelFactory {
  override get name(): string {
    return TYPE;
  }

  override get fileFormat(): Contents.FileFormat {
    return null;
  }

  override createNew(...options: Parameters<Base64ModelFactory["createNew"]>) {
    return Object.assign(super.createNew(...options), { readOnly: true });
  }
}

async function fetchBundle(contents: Contents.IManager, path: string): Promise<unknown> {
  try {
    const [{ bundleIn }, url] = await Promise.all([import("./archive.ts"), contents.getDownloadUrl(path)]);
    const response = await ServerConnection.makeRequest(url, {}, contents.serverSettings);
    if (!response.ok || !response.body) throw new Error(`could not be fetched: ${response.statusText}`);
    return await bundleIn(response.body);
  } catch (error) {
    throw new Error(`${PathExt.basename(path)} ${(error as Error).message}.`);
  }
}

/** Calls `changed` when the file is written again, for as long as the widget is open. */
function watchFile(contents: Contents.IManager, widget: DocumentWidget, changed: () => void): void {
  let last = widget.context.contentsModel?.last_modified;
  const look = async () => {
    if (!widget.isVisible || document.hidden) return;
    const file = await contents.get(widget.context.path, { content: false }).catch(() => null);
    if (!file || widget.isDisposed || file.last_modified === last) return;
    last = file.last_modified;
    changed();
  };
  const timer = setInterval(look, POLL_MS);
  widget.disposed.connect(() => clearInterval(timer));
}

export const file: JupyterFrontEndPlugin<void> = {
  id: "nbtensor:file",
  description: "Steps through .nbtape files.",
  autoStart: true,
  optional: [ILayoutRestorer],
  activate({ commands, docRegistry, serviceManager }, restorer: ILayoutRestorer | null) {
    const tracker = new WidgetTracker<DocumentWidget>({ namespace: TYPE });

    // There is nothing to save, and JupyterLab's own command would answer with an error.
    commands.addCommand(SAVE_NOTHING, { execute: () => {} });
    commands.addKeyBinding({ command: SAVE_NOTHING, keys: ["Accel S"], selector: ".nbt-file" });

    class Factory extends ABCWidgetFactory<DocumentWidget> {
      protected createNewWidget(context: DocumentRegistry.Context): DocumentWidget {
        const content = new Panel();
        Object.assign(content.node.style, { overflow: "auto", padding: "12px" });
        let kernel: FileKernel | undefined;
        const show = () => {
          content.widgets[0]?.dispose();
          const view = new SavedView();
          content.addWidget(view);
          kernel ??= new FileKernel(serviceManager, context.path);
          void view.open(fetchBundle(serviceManager.contents, context.path), {}, kernel);
        };
        // "Reload from Disk" reports a change.
        void context.ready.then(() => {
          if (widget.isDisposed) return;
          show();
          context.fileChanged.connect(show, content);
          watchFile(serviceManager.contents, widget, show);
        });
        const widget = new DocumentWidget({ content, context });
        widget.title.icon = icon;
        widget.addClass("nbt-file");
        widget.disposed.connect(() => kernel?.shutDown());
        void tracker.add(widget);
        context.pathChanged.connect(() => {
          void tracker.save(widget);
          kernel?.shutDown();
          kernel = undefined;
          show();
        }, widget);
        return widget;
      }
    }

    docRegistry.addFileType({
      name: TYPE,
      displayName: "Tape",
      extensions: [".nbtape"],
      fileFormat: "base64",
      icon,
    });
    docRegistry.addModelFactory(new UnloadedModelFactory());
    docRegistry.addWidgetFactory(
      new Factory({ name: FACTORY, modelName: TYPE, fileTypes: [TYPE], defaultFor: [TYPE], readOnly: true }),
    );
    void restorer?.restore(tracker, {
      command: "docmanager:open",
      args: ({ context }) => ({ path: context.path, factory: FACTORY }),
      name: ({ context }) => context.path,
    });
  },
};
