import { messageOf, useViewer, type ViewerState } from "../state.ts";
import { IconButton } from "../toolbar/IconButton.tsx";
import { asPng, graphAsSvg } from "./picture.ts";

/** How long the file's URL stays valid. Revoking it at once could cancel the download. */
const KEEP_MS = 60_000;

/** A large graph has only the cards near the view on the page, so this widens the view for a moment. */
async function withAllCards<T>({ visible, drawing }: ViewerState, read: () => T): Promise<T> {
  const view = visible.value;
  const whole = view && { ...view, x: 0, width: drawing.value.width };
  visible.value = whole;
  try {
    await new Promise(requestAnimationFrame);
    return read();
  } finally {
    if (visible.value === whole) visible.value = view;
  }
}

export function ExportButton() {
  const state = useViewer();

  async function save(event?: MouseEvent) {
    const viewer = (event?.target as Element | undefined)?.closest(".nbtensor");
    const graph = viewer?.querySelector<SVGSVGElement>(".nbt-graph > svg");
    if (!graph) return;
    const download = `tape-step-${state.position.value}.${event?.shiftKey ? "png" : "svg"}`;
    try {
      const svg = await withAllCards(state, () => graphAsSvg(graph));
      const href = URL.createObjectURL(event?.shiftKey ? await asPng(svg) : svg);
      Object.assign(document.createElement("a"), { href, download }).click();
      setTimeout(() => URL.revokeObjectURL(href), KEEP_MS);
    } catch (error) {
      state.statusMessage.value = `The picture could not be made: ${messageOf(error)}`;
    }
  }

  return <IconButton icon="export" name="Export" hint="SVG, or PNG with Shift" act={save} />;
}
