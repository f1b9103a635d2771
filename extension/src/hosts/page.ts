/**
 * A plain script that puts a viewer before each `<script type="application/vnd.nbtensor.tape+json">` of a
 * page. The one marked `data-fragment` has the page to itself: it keeps its step in the page's address, as in
 * `#step=3`, and takes the keys without a click.
 */

import type { MountedViewer } from "../viewer/index.tsx";
import { messageOf } from "../viewer/state.ts";
import { MIME } from "./saved/bundle.ts";
import { mountSaved } from "./saved/index.ts";

/** The least time between two updates of the address. Browsers refuse more frequent ones. */
const MIN_INTERVAL_MS = 120;

function stepInAddress(): number | undefined {
  const digits = location.hash.match(/^#step=(\d+)$/)?.[1];
  return digits === undefined ? undefined : Number(digits);
}

function keepInAddress(viewer: MountedViewer): void {
  let [written, timer] = [-MIN_INTERVAL_MS, 0];
  addEventListener("hashchange", () => {
    const step = stepInAddress();
    if (step !== undefined) viewer.goTo(step);
  });
  viewer.onStep((step) => {
    const write = () => {
      written = performance.now();
      history.replaceState(null, "", `${location.href.split("#")[0]}#step=${step}`);
    };
    const wait = written + MIN_INTERVAL_MS - performance.now();
    clearTimeout(timer);
    if (wait > 0) timer = window.setTimeout(write, wait);
    else write();
  });
}

/** This does not focus the viewer. In a frame, that would take the keys from the page around it. */
function takeKeys(element: HTMLElement): void {
  addEventListener("keydown", (event) => {
    const viewer = event.target === document.body && element.querySelector(".nbtensor");
    if (viewer && !viewer.dispatchEvent(new KeyboardEvent("keydown", event))) event.preventDefault();
  });
}

async function show(script: HTMLScriptElement): Promise<void> {
  const element = document.createElement("div");
  element.className = "nbt-on-page";
  script.before(element);
  const ownsPage = "fragment" in script.dataset;
  if (ownsPage) takeKeys(element);
  const step = ownsPage ? stepInAddress() : undefined;
  try {
    const viewer = await mountSaved(element, JSON.parse(script.text), step === undefined ? {} : { step });
    if (ownsPage) keepInAddress(viewer);
  } catch (error) {
    element.textContent = messageOf(error);
  }
}

const showAll = () => document.querySelectorAll<HTMLScriptElement>(`script[type="${MIME}"]`).forEach(show);
if (document.readyState === "loading") document.addEventListener("DOMContentLoaded", showAll);
else showAll();
