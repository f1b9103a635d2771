/** The whole graph at the step on screen, as a picture that needs no style sheet. */

/** The properties that the style sheets give to the graph's parts. */
const PAINT = ["fill", "stroke", "stroke-width", "stroke-dasharray", "stroke-linejoin", "opacity"];
const BY_TAG: Record<string, string[]> = {
  g: ["opacity"],
  image: ["opacity", "image-rendering"],
  text: [...PAINT, "font-family", "font-size", "font-weight", "text-anchor", "paint-order"],
  title: [],
};
const CONTROLS = "foreignObject, .nbt-grips > path";
const MARGIN = 16;
const PIXELS_PER_POINT = 3;
/** Browsers make no larger canvas. */
const [MAX_SIDE, MAX_PIXELS] = [32_000, 2 ** 26];

export function graphAsSvg(graph: SVGSVGElement): Blob {
  const stage = graph.querySelector(".nbt-stage") as SVGGElement;
  // The camera hides the text of a graph that is too small to read.
  const wasFar = stage.classList.contains("nbt-far");
  stage.classList.remove("nbt-far");
  for (const animation of graph.getAnimations({ subtree: true })) animation.finish();
  const copy = graph.cloneNode(true) as SVGSVGElement;
  const originals = graph.querySelectorAll("*");
  copy.querySelectorAll("*").forEach((part, i) => {
    inlineStyles(part, getComputedStyle(originals[i] as Element));
  });
  const { x, y, width, height } = stage.getBBox();
  stage.classList.toggle("nbt-far", wasFar);
  for (const control of copy.querySelectorAll(CONTROLS)) control.remove();
  copy.querySelector(".nbt-stage")?.setAttribute("transform", `translate(${MARGIN - x} ${MARGIN - y})`);

  const size = { width: `${Math.ceil(width) + 2 * MARGIN}`, height: `${Math.ceil(height) + 2 * MARGIN}` };
  const paper = getComputedStyle(graph.closest(".nbtensor") ?? graph).backgroundColor;
  copy.removeAttribute("style");
  setAll(copy, { ...size, viewBox: `0 0 ${size.width} ${size.height}`, role: "img" });
  const style = create("style", {});
  style.textContent = `${fontFaces()} text { white-space: pre }`;
  copy.prepend(style, create("rect", { ...size, fill: toRgb(paper) }));
  // Replace control characters, which XML cannot hold.
  const text = new XMLSerializer()
    .serializeToString(copy)
    .replace(/(?![\t\n\r])[\p{Cc}\uFFFE\uFFFF]/gu, "\uFFFD");
  return new Blob([text], { type: "image/svg+xml" });
}

export async function asPng(svg: Blob): Promise<Blob> {
  const image = new Image();
  image.src = `data:image/svg+xml,${encodeURIComponent(await svg.text())}`;
  await image.decode();
  const { width, height } = image;
  const scale = Math.min(
    PIXELS_PER_POINT,
    MAX_SIDE / Math.max(width, height),
    Math.sqrt(MAX_PIXELS / (width * height)),
  );
  const canvas = new OffscreenCanvas(Math.round(width * scale), Math.round(height * scale));
  canvas.getContext("2d")?.drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob();
}

/** Turns styles into attributes, which slide programs and editors read best. */
function inlineStyles(part: Element, style: CSSStyleDeclaration): void {
  part.removeAttribute("style");
  for (const name of BY_TAG[part.tagName] ?? PAINT) {
    const setting = style.getPropertyValue(name);
    const isColour = (name === "fill" || name === "stroke") && setting !== "none";
    part.setAttribute(name, isColour ? toRgb(setting) : setting);
  }
  if (style.display === "none") part.setAttribute("display", "none");
  if (style.transform !== "none") part.setAttribute("transform", style.transform);
  const track = style.offsetPath.match(/^path\("(.*)"\)$/)?.[1];
  if (track) {
    const path = create("path", { d: track }) as SVGPathElement;
    const { x, y } = path.getPointAtLength(
      (path.getTotalLength() * Number.parseFloat(style.offsetDistance)) / 100,
    );
    part.setAttribute("transform", `translate(${x} ${y})`);
  }
}

/** Rewrites a colour as `rgb(…)`. Mixed colours are computed as `color(srgb …)`, which only browsers read. */
function toRgb(colour: string): string {
  const [red, green, blue, alpha = 1] = colour.match(/[\d.]+(e-\d+)?/g)?.map(Number) ?? [];
  const unit = colour.startsWith("color(") ? 255 : 1;
  const channels = [red, green, blue].map((channel = 0) => Math.round(channel * unit)).join();
  return alpha === 0 ? "none" : alpha === 1 ? `rgb(${channels})` : `rgba(${channels},${alpha})`;
}

function fontFaces(): string {
  const rules = [
    ...(document.querySelector<HTMLStyleElement>("style[data-nbtensor]")?.sheet?.cssRules ?? []),
  ];
  return rules
    .filter((rule) => rule instanceof CSSFontFaceRule && rule.style.fontFamily.includes("nbtensor"))
    .map((rule) => rule.cssText)
    .join(" ");
}

function create(tag: string, attributes: Record<string, string>): SVGElement {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  setAll(element, attributes);
  return element;
}

function setAll(element: Element, attributes: Record<string, string>): void {
  for (const [name, setting] of Object.entries(attributes)) element.setAttribute(name, setting);
}
