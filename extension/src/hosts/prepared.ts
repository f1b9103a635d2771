import type { AnyModel, Render, RenderProps } from "@anywidget/types";

export type Widget = { render(context: RenderProps<never>, link: AnyModel): ReturnType<Render> };

const page = globalThis as { nbtensorWidgets?: Map<string, () => Promise<Widget>> };
page.nbtensorWidgets ??= new Map();

/** Loaders for the page's copy of the widget, by `BUILD`. A kernel of another release finds none. */
export const prepared = page.nbtensorWidgets;
