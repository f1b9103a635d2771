/** Opens `.nbtape` files, with no kernel. */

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
import { icon } from "./icon.ts";
import { SavedView } from "./SavedView.ts";

const [TYPE, FACTORY] = ["nbtape", "Tape viewer"];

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

export const file: JupyterFrontEndPlugin<void> = {
  id: "nbtensor:file",
  description: "Steps through .nbtape files.",
  autoStart: true,
  optional: [ILayoutRestorer],
  activate({ docRegistry, serviceManager }, restorer: ILayoutRestorer | null) {
    const tracker = new WidgetTracker<DocumentWidget>({ namespace: TYPE });

    class Factory extends ABCWidgetFactory<DocumentWidget> {
      protected createNewWidget(context: DocumentRegistry.Context): DocumentWidget {
        const content = new Panel();
        Object.assign(content.node.style, { overflow: "auto", padding: "12px" });
        const show = () => {
          content.widgets[0]?.dispose();
          const view = new SavedView();
          content.addWidget(view);
          void view.open(fetchBundle(serviceManager.contents, context.path));
        };
        // "Reload from Disk" reports a change.
        void context.ready.then(() => {
          show();
          context.fileChanged.connect(show, content);
        });
        const widget = new DocumentWidget({ content, context });
        widget.title.icon = icon;
        void tracker.add(widget);
        context.pathChanged.connect(() => void tracker.save(widget), widget);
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
