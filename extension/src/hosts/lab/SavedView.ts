import { Widget } from "@lumino/widgets";
import type { Host, MountedViewer, Options } from "../../viewer/index.tsx";

/** A viewer with no kernel, or the reason why there can be none. Its code loads when first needed. */
export class SavedView extends Widget {
  private viewer: MountedViewer | undefined;

  /** Resolves to whether the bundle could be read. */
  async open(payload: unknown, options: Partial<Options> = {}, rest?: Host): Promise<boolean> {
    try {
      const [{ mountSaved }, bundle] = await Promise.all([import("../saved/index.ts"), payload]);
      this.viewer = await mountSaved(this.node, bundle, options, rest);
      if (this.isDisposed) this.viewer.unmount();
      return true;
    } catch (error) {
      const reason = Object.assign(document.createElement("p"), { role: "alert" });
      reason.textContent = (error as Error).message;
      this.node.replaceChildren(reason);
      return false;
    }
  }

  override dispose(): void {
    this.viewer?.unmount();
    super.dispose();
  }
}
