import css from "./index.css?text";

/** The families that fonts.css declares. */
export const SANS = '"nbtensor Inter", system-ui, sans-serif';
export const MONO = '"nbtensor Mono", ui-monospace, monospace';

let installed: Promise<unknown> | undefined;

function newSheet(): HTMLStyleElement {
  const style = document.createElement("style");
  style.dataset.nbtensor = "";
  style.textContent = css;
  return style;
}

/** Adds the style sheet to the page once, and waits for the fonts, since layout measures text in them. */
export function installStyles(): Promise<unknown> {
  if (!installed) {
    document.head.append(newSheet());
    const fonts = [`13px ${SANS}`, `13px ${MONO}`, "13px KaTeX_Main", "italic 13px KaTeX_Math"];
    installed = Promise.allSettled(fonts.map((font) => document.fonts.load(font)));
  }
  return installed;
}

/** The page's style sheets do not reach into a shadow root. Its own do, but cannot declare fonts. */
export function installStylesAround(element: Element): void {
  const root = element.getRootNode();
  if (root instanceof ShadowRoot && !root.querySelector("style[data-nbtensor]")) root.append(newSheet());
}
