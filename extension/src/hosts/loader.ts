/** Each widget's `_esm`. Unless the page has the viewer, it imports the copy that one model holds. */

import type { AnyModel, Render } from "@anywidget/types";
import { prepared, type Widget } from "./prepared.ts";

type Gzipped = DataView<ArrayBuffer>;
type CodeModel = AnyModel<{ gzipped: Gzipped | null }> & {
  comm_live?: boolean;
  imported?: Promise<Widget | undefined>;
};

/** The kernel sends the code with the first tape only if both fit in a megabyte. Else this asks for it. */
function fetchCode(codeModel: CodeModel): Promise<Gzipped | null> {
  return new Promise((resolve) => {
    const look = () => {
      if (codeModel.get("gzipped") || codeModel.comm_live === false) resolve(codeModel.get("gzipped"));
    };
    codeModel.on("change:gzipped comm_live_update", look);
    look();
    if (!codeModel.get("gzipped") && codeModel.comm_live !== false) codeModel.send({});
  });
}

async function unpack(codeModel: CodeModel): Promise<Widget | undefined> {
  const gzipped = await fetchCode(codeModel);
  if (!gzipped) return undefined;
  const stream = new Blob([gzipped]).stream().pipeThrough(new DecompressionStream("gzip"));
  const code = await new Response(stream).arrayBuffer();
  const url = URL.createObjectURL(new Blob([code], { type: "text/javascript" }));
  try {
    const widget: Widget = await import(url);
    // In marimo each viewer comes with a copy of the code, and only the first need be imported.
    prepared.set(BUILD, async () => widget);
    return widget;
  } finally {
    URL.revokeObjectURL(url);
  }
}

const render: Render = async (context) => {
  const { el, model } = context;
  const codeModel = (await model.widget_manager.get_model(model.get("_bundle"))) as CodeModel;
  const load = prepared.get(BUILD);
  if (!load && !codeModel.get("gzipped")) el.textContent = "The tape appears as soon as the kernel is free.";
  codeModel.imported ??= load?.().catch(() => unpack(codeModel)) ?? unpack(codeModel);
  const widget = await codeModel.imported;
  el.textContent = widget ? "" : "The kernel went before it sent the viewer. Run the cell again.";
  if (widget) return widget.render(context as never, codeModel);
  el.dataset.kernel = "false";
  delete codeModel.imported;
};

export default { render };
