/** Pan and zoom. A plain wheel or one finger is left to scroll the page. */

import { select } from "d3-selection";
import { type D3ZoomEvent, ZoomTransform, zoom, zoomTransform } from "d3-zoom";
import type { Rect } from "./routes.ts";

export interface Size {
  width: number;
  height: number;
}

/** The part of the content that is in view, and how many pixels each of its units takes. */
export type View = Rect & { scale: number };

export const MARGIN = 26;
/** Below this scale, 13px labels are hard to read, so the view shows a part and follows the step. */
const MIN_READABLE_SCALE = 0.68;
/** A chain that is wrapped into rows may be a little smaller, since a part of it would be hard to follow. */
const MIN_WRAPPED_SCALE = 0.56;
const FOLLOW_SCALE = 0.85;
/** Below this scale text is hidden. It cannot be read, and drawing it for hundreds of cards is slow. */
const MIN_TEXT_SCALE = 0.15;

function fitScale(content: Size, view: Size): number {
  return Math.min((view.width - 2 * MARGIN) / content.width, (view.height - 2 * MARGIN) / content.height);
}

/** `magnify` is 1 in a notebook, and more in full screen. */
export function readableScale(content: Size & { isWrapped?: boolean }, view: Size, magnify: number): number {
  const fit = fitScale(content, view);
  const least = content.isWrapped ? MIN_WRAPPED_SCALE : MIN_READABLE_SCALE;
  return fit >= least ? Math.min(fit, 1.1 * magnify) : FOLLOW_SCALE * Math.sqrt(magnify);
}

export class Camera {
  content: Size = { width: 0, height: 0 };
  magnify = 1;
  private readonly svg: SVGSVGElement;
  private readonly behaviour = zoom<SVGSVGElement, unknown>();
  /** The SVG's size, cached. Reading it from the DOM during a step would force an extra layout. */
  private view: Size = { width: 0, height: 0 };
  private animate = false;
  private movedByUser = false;

  constructor(svg: SVGSVGElement, stage: SVGGElement, moved: (visible: View) => void) {
    this.svg = svg;
    this.behaviour
      .scaleExtent([0.01, 5])
      .clickDistance(4)
      .extent(() => [
        [0, 0],
        [this.view.width, this.view.height],
      ])
      .wheelDelta((event) => -Math.max(-30, Math.min(event.deltaY * (event.deltaMode ? 16 : 1), 30)) / 100)
      .filter((event) => {
        if (event.type === "wheel") return event.ctrlKey || event.metaKey || this.magnify > 1;
        return event.type === "touchstart"
          ? event.touches.length > 1
          : event.type === "mousedown" && !event.button;
      })
      .on("zoom", ({ transform: { x, y, k }, sourceEvent }: D3ZoomEvent<SVGSVGElement, unknown>) => {
        this.movedByUser ||= Boolean(sourceEvent);
        stage.classList.toggle("nbt-gliding", this.animate);
        stage.classList.toggle("nbt-far", k < MIN_TEXT_SCALE);
        stage.style.transform = `translate(${x}px, ${y}px) scale(${k})`;
        moved({ x: -x / k, y: -y / k, width: this.view.width / k, height: this.view.height / k, scale: k });
      });
    svg.addEventListener("wheel", (event) => this.panSideways(event), { passive: false });
    select(svg).call(this.behaviour);
  }

  /** Keeps the last size while the SVG has none, as when a notebook hides a cell that is scrolled away. */
  measure(): Size {
    const { clientWidth: width, clientHeight: height } = this.svg;
    if (width) this.view = { width, height };
    return this.view;
  }

  /** Goes to the readable scale, around `focus` if not everything fits. */
  frame(focus: Rect | undefined): void {
    this.centre(focus, readableScale(this.content, this.view, this.magnify), false);
  }

  /** Follows a live graph as it grows. It never zooms back in, and keeps a zoom that the user chose. */
  followGrowth(focus: Rect | undefined): void {
    const scale = Math.min(zoomTransform(this.svg).k, readableScale(this.content, this.view, this.magnify));
    if (!this.movedByUser) this.centre(focus, Math.max(scale, FOLLOW_SCALE), true);
    else if (focus) this.reveal(focus);
  }

  /** Fills the view with `part`, or else with everything. */
  fit(part?: Rect): void {
    this.movedByUser = true;
    this.centre(part, Math.min(fitScale(part ?? this.content, this.view), 1.1 * this.magnify), true);
  }

  zoomBy(factor: number): void {
    this.movedByUser = true;
    this.move(true, () => this.behaviour.scaleBy(select(this.svg), factor));
  }

  panTo(focus: Rect): void {
    this.centre(focus, zoomTransform(this.svg).k, true);
  }

  /** Moves only if `focus` is out of view. */
  reveal(focus: Rect): void {
    const { x, y, k } = zoomTransform(this.svg);
    const within = (start: number, size: number, room: number) => start >= 0 && start + size * k <= room;
    const { width, height } = this.view;
    if (!within(x + focus.x * k, focus.width, width) || !within(y + focus.y * k, focus.height, height)) {
      this.panTo(focus);
    }
  }

  /** Whether `rect` can be seen whole without zooming out. */
  canShow(rect: Rect): boolean {
    const { k } = zoomTransform(this.svg);
    return fitScale(rect, this.view) >= k;
  }

  private centre(focus: Rect | undefined, k: number, animate: boolean): void {
    if (!(k > 0)) return;
    const shift = (middle: number, content: number, room: number) =>
      content * k <= room - 2 * MARGIN + 1
        ? (room - content * k) / 2
        : Math.max(room - MARGIN - content * k, Math.min(room / 2 - middle * k, MARGIN));
    const { x = 0, y = 0, width = 0, height = this.content.height } = focus ?? {};
    const transform = new ZoomTransform(
      k,
      shift(x + width / 2, this.content.width, this.view.width),
      shift(y + height / 2, this.content.height, this.view.height),
    );
    this.move(animate, () => this.behaviour.transform(select(this.svg), transform));
  }

  private move(animate: boolean, change: () => void): void {
    this.animate = animate;
    change();
    this.animate = false;
  }

  private panSideways(event: WheelEvent): void {
    if (event.ctrlKey || Math.abs(event.deltaX) <= 2 * Math.abs(event.deltaY)) return;
    event.preventDefault();
    event.stopImmediatePropagation();
    this.behaviour.translateBy(select(this.svg), -event.deltaX / zoomTransform(this.svg).k, 0);
  }
}
