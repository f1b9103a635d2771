/** Each widget's `_esm`. Unless the page has the viewer, it imports the copy that one model holds. */

import type { AnyModel, Render } from "@anywidget/types";
import { prepared, type Widget } from "./prepared.ts";

type Gzipped = DataView<ArrayBuffer>;
type Bundle = AnyModel<{ gzipped: Gzipped | null }> & {
  comm_live?: boolean;
  imported?: Promise<Widget | undefined>;
};

/** The kernel sends the code unasked only where it fits in a viewer's first megabyte. */
function fetchCode(bundle: Bundle): Promise<Gzipped | null> {
  return new Promise((resolve) => {
    const look = () => {
      if (bundle.get("gzipped") || bundle.comm_live === false) resolve(bundle.get("gzipped"));
    };
    bundle.on("change:gzipped comm_live_update", look);
    look();
    if (!bundle.get("gzipped") && bundle.comm_live !== false) bundle.send({});
  });
}

async function unpack(bundle: Bundle): Promise<Widget | undefined> {
  const gzipped = await fetchCode(bundle);
  if (!gzipped) return undefined;
  const stream = new Blob([gzipped]).stream().pipeThrough(new DecompressionStream("gzip"));
  const code = await new Response(stream).arrayBuffer();
  const url = URL.createObjectURL(new Blob([code], { type: "text/javascript" }));
  try {
    return await import(url);
  } finally {
    URL.revokeObjectURL(url);
  }
}

const render: Render = async (context) => {
  const { el, model } = context;
  const bundle = (await model.widget_manager.get_model(model.get("_bundle"))) as Bundle;
  const load = prepared.get(BUILD);
  if (!load && !bundle.get("gzipped")) el.textContent = "The tape appears as soon as the kernel is free.";
  bundle.imported ??= load?.().catch(() => unpack(bundle)) ?? unpack(bundle);
  const widget = await bundle.imported;
  el.textContent = widget ? "" : "The kernel went before it sent the viewer. Run the cell again.";
  if (widget) return widget.render(context as never, bundle);
  el.dataset.kernel = "false";
  delete bundle.imported;
};

export default { render };
