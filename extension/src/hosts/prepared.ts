import type { AnyModel, Render, RenderProps } from "@anywidget/types";

export type Widget = { render(context: RenderProps<never>, link: AnyModel): ReturnType<Render> };

const page = globalThis as { nbtensorWidgets?: Map<string, () => Promise<Widget>> };
page.nbtensorWidgets ??= new Map();

/** Loads the JupyterLab extension's copy of the widget, by its `BUILD`. A kernel's may be of another release. */
export const prepared = page.nbtensorWidgets;
