/** Each widget's `_esm`. It imports the viewer from the one model that holds the kernel's copy. */

import type { AnyModel, Render } from "@anywidget/types";

type Widget = { render(context: Parameters<Render>[0], link: AnyModel): ReturnType<Render> };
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
  bundle.imported ??= unpack(bundle);
  return (await bundle.imported).render(context, bundle);
};

export default { render };
