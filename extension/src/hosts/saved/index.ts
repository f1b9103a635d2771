import { type Host, type MountedViewer, mount, type Options } from "../../viewer/index.tsx";
import { readBundle } from "./bundle.ts";
import { savedHost } from "./host.ts";

/** Shows a saved bundle, or rejects with a sentence that says why it cannot. `rest` is as for `savedHost`. */
export async function mountSaved(
  element: HTMLElement,
  payload: unknown,
  options: Partial<Options> = {},
  rest?: Host,
): Promise<MountedViewer> {
  const bundle = await readBundle(payload);
  const { scene, host } = savedHost(bundle, rest);
  return mount(element, scene, host, { ...bundle.options, ...options });
}
