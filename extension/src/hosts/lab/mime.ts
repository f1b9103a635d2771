/** Renders a cell's tape. This outranks the widget, so it hosts the widget for as long as a kernel has it. */

import type { OutputArea } from "@jupyterlab/outputarea";
import type { IRenderMime } from "@jupyterlab/rendermime-interfaces";
import { Panel, type Widget } from "@lumino/widgets";
import { MIME } from "../saved/bundle.ts";
import { SavedView } from "./SavedView.ts";
import { areaOf, drawWidget, WIDGET } from "./widgets.ts";

/** Marks the output after a tape's, which has the widget for pages with no extension. */
const HOSTED = "application/vnd.nbtensor.widget+json";
/** Marks a widget that has no saved copy, and that is simply left out once its kernel has gone. */
const LIVE_ONLY = "application/vnd.nbtensor.live-only+json";
/** How long a cell that has just run waits for its widget before it shows the saved copy meanwhile. */
const WIDGET_WAIT_MS = 5000;

/** The widget's code comes from the kernel and may be of another release, but its handles stay the same. */
const timelineOf = (view?: Widget) => view?.node.querySelector<HTMLInputElement>('[aria-label="Timeline"]');

/** Says which widget is the live viewer of this output's tape. */
const widgetOf = ({ data, metadata }: IRenderMime.IMimeModel) =>
  data[WIDGET] ?? Object(metadata[MIME]).widget;

class EmptyOutput extends Panel implements IRenderMime.IRenderer {
  async renderModel(): Promise<void> {}

  protected override onAfterAttach(): void {
    this.parent?.hide();
  }
}

class LiveOnlyOutput extends Panel implements IRenderMime.IRenderer {
  private model: IRenderMime.IMimeModel | undefined;
  private stopDrawing: (() => void) | undefined;

  async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    this.model = model;
    if (this.isAttached) this.draw();
  }

  override dispose(): void {
    this.stopDrawing?.();
    super.dispose();
  }

  protected override onAfterAttach(): void {
    if (!this.stopDrawing) this.draw();
  }

  private draw(): void {
    const area = areaOf(this);
    if (!area || !this.model?.trusted) return;
    this.stopDrawing?.();
    this.stopDrawing = drawWidget(area, widgetOf(this.model), (live) => {
      for (const old of [...this.widgets]) old.dispose();
      this.addWidget(live);
    });
  }
}

class TapeOutput extends Panel implements IRenderMime.IRenderer {
  private model: IRenderMime.IMimeModel | undefined;
  private widgetId: string | undefined;
  private wasTrusted = false;
  private saved: SavedView | undefined;
  private live: IRenderMime.IRenderer | undefined;
  /** Ends the timers and the observer of the output on show. */
  private showing: AbortController | undefined;

  async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    const widget = Object(widgetOf(model)).model_id;
    const isSameWidget =
      widget !== undefined && widget === this.widgetId && model.trusted === this.wasTrusted;
    this.model = model;
    this.widgetId = widget;
    this.wasTrusted = model.trusted;
    // The kernel sends the picture first and the full saved copy after it. That must not restart the viewer.
    if (isSameWidget && this.showing) {
      const step = timelineOf(this.saved)?.valueAsNumber;
      if (!this.saved) return;
      this.saved.dispose();
      this.saved = undefined;
      return this.showSaved(step);
    }
    this.clear();
    if (this.isAttached) this.draw(model);
  }

  override dispose(): void {
    this.clear();
    super.dispose();
  }

  protected override onAfterAttach(): void {
    if (this.model && !this.showing) this.draw(this.model);
  }

  private clear(): void {
    this.showing?.abort();
    for (const child of [...this.widgets]) child.dispose();
    this.showing = this.saved = this.live = undefined;
  }

  private draw(model: IRenderMime.IMimeModel): void {
    this.showing = new AbortController();
    const area = areaOf(this);
    if (!area || !model.trusted || !widgetOf(model)) this.showSaved();
    else this.followWidget(model, area, this.showing.signal);
  }

  private followWidget(model: IRenderMime.IMimeModel, area: OutputArea, ended: AbortSignal): void {
    const stopDrawing = drawWidget(area, widgetOf(model), (live) => {
      this.live?.dispose();
      this.live = live;
      live.hide();
      this.addWidget(live);
    });
    const timeout = setTimeout(() => this.showSaved(), area.future ? WIDGET_WAIT_MS : 0);
    let step: number | undefined;
    const observer = new MutationObserver(() => {
      const { live } = this;
      const timeline = timelineOf(live);
      if (live && timeline?.closest('[data-kernel="true"]')) {
        stopDrawing();
        clearTimeout(timeout);
        step = timeline.valueAsNumber;
        if (live.isHidden) this.showLive(live, timeline);
      } else if (live && (!live.isHidden || live.node.querySelector('[data-kernel="false"]'))) {
        live.dispose();
        this.live = undefined;
        this.showSaved(step);
      }
    });
    observer.observe(this.node, {
      subtree: true,
      childList: true,
      attributeFilter: ["data-kernel", "aria-valuetext"],
    });
    ended.onabort = () => {
      stopDrawing();
      clearTimeout(timeout);
      observer.disconnect();
    };
  }

  private showLive(live: Widget, timeline: HTMLInputElement): void {
    const before = timelineOf(this.saved);
    if (before && before.value !== before.max) {
      timeline.value = before.value;
      timeline.dispatchEvent(new Event("input"));
    }
    const hadFocus = this.node.contains(document.activeElement);
    this.saved?.dispose();
    this.saved = undefined;
    live.show();
    if (hadFocus) timeline.closest<HTMLElement>(".nbtensor")?.focus({ preventScroll: true });
  }

  private showSaved(step?: number): void {
    if (this.saved || !this.model) return;
    const { data } = this.model;
    const saved = new SavedView();
    this.saved = saved;
    this.addWidget(saved);
    void saved.open(data[MIME], step === undefined ? {} : { step }).then((isOpen) => {
      if (isOpen || !data["image/svg+xml"]) return;
      // An image runs no script and loads nothing.
      const src = `data:image/svg+xml,${encodeURIComponent(String(data["image/svg+xml"]))}`;
      saved.node.append(Object.assign(new Image(), { src, alt: "A picture of the tape" }));
    });
  }
}

const extension: IRenderMime.IExtension = {
  id: "nbtensor:mime",
  description: "Steps through the tapes of a saved notebook.",
  rank: -20,
  // A bundle is data, and the viewer writes all of it as text.
  rendererFactory: {
    safe: true,
    mimeTypes: [MIME, HOSTED, LIVE_ONLY],
    createRenderer: ({ mimeType }) =>
      mimeType === MIME ? new TapeOutput() : mimeType === HOSTED ? new EmptyOutput() : new LiveOnlyOutput(),
  },
};

export default extension;
