/** Each widget's `_esm`. Unless the page has the viewer, it imports the copy that one model holds. */

import type { AnyModel, Render } from "@anywidget/types";
import { prepared, type Widget } from "./prepared.ts";

type Bundle = AnyModel<{ gzipped: DataView<ArrayBuffer> }> & { imported?: Promise<Widget> };

async function unpack(bundle: Bundle): Promise<Widget> {
  const stream = new Blob([bundle.get("gzipped")]).stream().pipeThrough(new DecompressionStream("gzip"));
  const code = await new Response(stream).arrayBuffer();
  const url = URL.createObjectURL(new Blob([code], { type: "text/javascript" }));
  try {
    return await import(url);
  } finally {
    URL.revokeObjectURL(url);
  }
}

const render: Render = async (context) => {
  const bundle = (await context.model.widget_manager.get_model(context.model.get("_bundle"))) as Bundle;
  bundle.imported ??= prepared.get(BUILD)?.catch(() => unpack(bundle)) ?? unpack(bundle);
  return (await bundle.imported).render(context as never, bundle);
};

export default { render };
