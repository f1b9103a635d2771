/** Hosts the viewer in an anywidget, whose kernel answers its requests. */

import type { AnyModel, RenderProps } from "@anywidget/types";
import { type Host, mount, type Options, type Scene } from "../viewer/index.tsx";

export { warmUp } from "../viewer/index.tsx";

type State = { _scene: Scene; _options: Options; _key: string };
type Reply = { id: string; answer?: unknown; error?: string };

/** Every view of a widget, in every browser tab, receives every reply, so ids must differ between pages. */
const page = Math.random().toString(36).slice(2);
let serial = 0;
const viewCounts = new Map<string, number>();
/** Moving a cell removes its view and makes another, which must not count as the last one going. */
const GRACE_MS = 1000;

const GONE = "This needs the kernel that recorded the tape, which has gone. Run the cell again.";

/** anywidget does not tell a view whether its kernel is alive, so that is read from the code's model. */
type Link = AnyModel & { comm_live?: boolean };

/** `data-kernel` on the element tells the JupyterLab extension when a saved copy would serve better. */
function kernelHost(model: AnyModel<State>, link: Link, element: HTMLElement, view: string): Host {
  const waiting = new Map<string, (reply: Reply) => void>();
  model.on("msg:custom", (reply: Reply) => {
    waiting.get(reply.id)?.(reply);
    waiting.delete(reply.id);
  });
  const note = (isThere: boolean) => {
    element.dataset.kernel = String(isThere);
    if (!isThere) for (const [id, settle] of waiting) settle({ id, error: GONE });
  };
  note(link.comm_live !== false);
  model.on("comm_live_update", () => note(link.comm_live !== false));
  return {
    request: (kind, request) =>
      new Promise((resolve, reject) => {
        const id = `${page}-${serial++}`;
        waiting.set(id, ({ answer, error }) => (error ? reject(new Error(error)) : resolve(answer as never)));
        try {
          if (link.comm_live === false) throw new Error(GONE);
          model.send({ id, view, kind, request });
        } catch {
          note(false);
        }
      }),
  };
}

/** The kernel keeps a tape's tensors for as long as it is on screen. */
function countView(model: AnyModel<State>, view: string, change: 1 | -1): void {
  const key = model.get("_key");
  const views = (viewCounts.get(key) ?? 0) + change;
  viewCounts.set(key, views);
  try {
    model.send({ views, view });
  } catch {
    // The kernel has gone, and its tapes with it.
  }
}

/** The kernel puts a picture before the widget, for pages that cannot draw it. Returns what shows it again. */
function hidePicture(key: string): () => void {
  const style = document.createElement("style");
  style.textContent = `[data-nbt-picture="${CSS.escape(key)}"] { display: none }`;
  document.head.append(style);
  return () => style.remove();
}

export const render = ({ model, el }: RenderProps<State>, link: Link) => {
  const view = `${page}-${serial++}`;
  const viewer = mount(el, model.get("_scene"), kernelHost(model, link, el, view), model.get("_options"));
  model.on("change:_scene", () => viewer.show(model.get("_scene")));
  countView(model, view, 1);
  const showPicture = hidePicture(model.get("_key"));
  return () => {
    viewer.unmount();
    showPicture();
    setTimeout(() => countView(model, view, -1), GRACE_MS);
  };
};
