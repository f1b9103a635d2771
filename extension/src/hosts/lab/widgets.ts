/** Draws a kernel's widget inside an output of ours, and nothing if the widget has gone. */

import type { OutputArea } from "@jupyterlab/outputarea";
import type { IRenderMime } from "@jupyterlab/rendermime-interfaces";
import type { Widget } from "@lumino/widgets";

export const WIDGET = "application/vnd.jupyter.widget-view+json";
const POLL_MS = 250;

interface WidgetManager {
  restoredStatus: boolean;
  restored: { connect(listener: () => void): unknown };
  has_model(id: string): boolean;
}

export function areaOf(output: Widget): OutputArea | undefined {
  let area = output.parent;
  while (area && !("rendermime" in area)) area = area.parent;
  return (area as OutputArea | null) ?? undefined;
}

/**
 * Hands `place` a renderer of the widget, and a new one to replace it whenever the widget's factory changes.
 * While a notebook opens, ipywidgets replaces a placeholder factory, and renders only its own outputs again.
 * Returns a function that stops this.
 */
export function drawWidget(
  { rendermime, future }: OutputArea,
  widget: { model_id: string },
  place: (renderer: IRenderMime.IRenderer) => void,
): () => void {
  let factory: unknown;
  const tryWidget = () => {
    const newest = rendermime.getFactory(WIDGET);
    if (!newest || newest === factory) return;
    factory = newest;
    const live = rendermime.createRenderer(WIDGET);
    place(live);
    const draw = () =>
      live.renderModel(rendermime.createModel({ trusted: true, data: { [WIDGET]: { ...widget } } }));
    // The widget of a cell that has just run may still be on its way. With no kernel, neither settles.
    if (future) void draw();
    else
      void mayExist(live, widget.model_id).then((exists) =>
        exists && !live.isDisposed ? draw() : undefined,
      );
  };
  const poll = setInterval(tryWidget, POLL_MS);
  tryWidget();
  return () => clearInterval(poll);
}

/** Whether the kernel may have a widget. Asked to draw one that has gone, ipywidgets logs an error. */
async function mayExist(renderer: IRenderMime.IRenderer, id: string): Promise<boolean> {
  const manager: WidgetManager | undefined = await Object(renderer)._manager?.promise;
  if (!manager?.has_model) return true;
  if (!manager.restoredStatus)
    await new Promise<void>((resolve) => manager.restored.connect(() => resolve()));
  return manager.has_model(id);
}
