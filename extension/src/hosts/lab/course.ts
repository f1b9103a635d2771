/** The launcher's card, which copies the bundled notebooks into the user's folder and opens the tour. */

import type { JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette, showErrorMessage } from "@jupyterlab/apputils";
import { PathExt } from "@jupyterlab/coreutils";
import { IDefaultFileBrowser } from "@jupyterlab/filebrowser";
import { ILauncher } from "@jupyterlab/launcher";
import { type Contents, ServerConnection } from "@jupyterlab/services";
import { icon } from "./icon.ts";

const COMMAND = "nbtensor:tour";
const FOLDER = "nbtensor-notebooks";

/** Throws on any failure but "not found", so that a file which may exist is never overwritten. */
async function exists(contents: Contents.IManager, path: string): Promise<boolean> {
  try {
    await contents.get(path, { content: false });
    return true;
  } catch (error) {
    if (error instanceof ServerConnection.ResponseError && error.response.status === 404) return false;
    throw error;
  }
}

async function copyMissing(contents: Contents.IManager, folder: string): Promise<void> {
  const { default: files } = await import("course:");
  const folders = new Set(
    Object.keys(files).flatMap((name) => name.split("/").map((_, i, parts) => parts.slice(0, i).join("/"))),
  );
  const put = async (name: string, model: Partial<Contents.IModel>) => {
    const path = PathExt.join(folder, name);
    if (!(await exists(contents, path))) await contents.save(path, model);
  };
  for (const name of folders) await put(name, { type: "directory" });
  await Promise.all(
    Object.entries(files).map(([name, content]) => put(name, { type: "file", format: "base64", content })),
  );
}

export const course: JupyterFrontEndPlugin<void> = {
  id: "nbtensor:course",
  description: "Copies the tour and the lessons into the current folder.",
  autoStart: true,
  optional: [ILauncher, ICommandPalette, IDefaultFileBrowser],
  activate(
    app,
    launcher: ILauncher | null,
    palette: ICommandPalette | null,
    browser: IDefaultFileBrowser | null,
  ) {
    app.commands.addCommand(COMMAND, {
      label: ({ isPalette }) => (isPalette ? "Open the nbtensor Tour" : "nbtensor tour"),
      caption: `Copy nbtensor's notebooks into ${FOLDER}/, keeping any that are there, and open the tour`,
      icon,
      async execute({ cwd }) {
        const here = String(cwd ?? browser?.model.path ?? "");
        const folder = PathExt.basename(here) === FOLDER ? here : PathExt.join(here, FOLDER);
        try {
          await copyMissing(app.serviceManager.contents, folder);
        } catch (error) {
          return showErrorMessage(`The notebooks could not be copied into ${folder}`, error as Error);
        }
        return app.commands.execute("docmanager:open", { path: PathExt.join(folder, "tour.ipynb") });
      },
    });
    // The launcher's Notebook section shows `kernelIconUrl`, and ignores the command's icon.
    const image = icon.svgstr.replace("#616161", "#e8690f").replace('width="16"', 'width="64"');
    const kernelIconUrl = `data:image/svg+xml,${encodeURIComponent(image)}`;
    launcher?.add({ command: COMMAND, category: "Notebook", rank: 1000, kernelIconUrl });
    palette?.addItem({ command: COMMAND, category: "nbtensor", args: { isPalette: true } });
  },
};
