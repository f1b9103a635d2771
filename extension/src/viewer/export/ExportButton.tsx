import { messageOf, useViewer } from "../state.ts";
import { IconButton } from "../toolbar/IconButton.tsx";
import { graphAsPng, graphAsSvg } from "./picture.ts";

/** How long the file's URL stays valid. Revoking it at once could cancel the download. */
const KEEP_MS = 60_000;

export function ExportButton() {
  const state = useViewer();

  async function save(event?: MouseEvent) {
    const viewer = (event?.target as Element | undefined)?.closest(".nbtensor");
    const graph = viewer?.querySelector<SVGSVGElement>(".nbt-graph > svg");
    if (!graph) return;
    const download = `tape-step-${state.position.value}.${event?.shiftKey ? "png" : "svg"}`;
    try {
      const href = URL.createObjectURL(event?.shiftKey ? await graphAsPng(graph) : graphAsSvg(graph));
      Object.assign(document.createElement("a"), { href, download }).click();
      setTimeout(() => URL.revokeObjectURL(href), KEEP_MS);
    } catch (error) {
      state.statusMessage.value = `The picture could not be made: ${messageOf(error)}`;
    }
  }

  return <IconButton icon="export" name="Export" hint="SVG, or PNG with Shift" act={save} />;
}
