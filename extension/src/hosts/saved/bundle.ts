/** Reads what nbtensor/view/saved/bundle.py wrote. A bundle is not trusted: anyone may have made it. */

import type { Options } from "../../viewer/model/host.ts";
import type { Scene } from "../../viewer/model/scene.ts";

export const MIME = "application/vnd.nbtensor.tape+json";
const VERSION = 1;
const MAX_BYTES = 64 * 2 ** 20;
const MAX_STEPS = 20_000_000;

export type Entry = [kind: string, request: Record<string, unknown>, answer: unknown];

export interface Bundle {
  options: Options;
  /** A sentence on what the bundle had no room for, or "". */
  leftOut: string;
  /** The viewer opens with the first. The others hold the insides of its folds. */
  scenes: [Scene, ...Scene[]];
  entries: Entry[];
}

export async function readBundle(payload: unknown): Promise<Bundle> {
  const { version, options, leftOut, gzip } = Object(payload);
  if (version > VERSION) {
    throw new Error(
      `This tape was saved as version ${version}, and this viewer reads version ${VERSION}. ` +
        "Upgrade nbtensor.",
    );
  }
  try {
    const lines = (await unzip(gzip)).trimEnd().split("\n");
    const entries = lines.map((line): Entry => JSON.parse(line));
    const [first, ...rest] = entries.flatMap(([kind, , scene]) =>
      kind === "scene" ? [check(scene as Scene)] : [],
    );
    if (!first || !options) throw new Error("a part is missing");
    return { options, leftOut: String(leftOut ?? ""), scenes: [first, ...rest], entries };
  } catch (cause) {
    throw new Error(`This saved tape is damaged (${cause}). Record it again.`);
  }
}

async function unzip(base64: string): Promise<string> {
  const bytes = Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0));
  const reader = new Blob([bytes])
    .stream()
    .pipeThrough(new DecompressionStream("gzip"))
    .pipeThrough(new TextDecoderStream())
    .getReader();
  let text = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    text += piece.value;
    if (text.length > MAX_BYTES) throw new Error(`it unpacks to more than ${MAX_BYTES} bytes`);
  }
  return text;
}

/** Refuses a scene that would hang the viewer. Other bad data only makes it throw, so needs no check. */
function check(scene: Scene): Scene {
  const { runs, packed, folds } = scene;
  const total = (counts: number[]) => counts.reduce((sum, count) => sum + Math.abs(count) + 1, 0);
  let steps = total([...runs.map((run) => run[3]), ...(packed?.opSites.map((copy) => copy[1]) ?? [])]);
  const lengths: number[] = [];
  for (const [back, copied, run] of packed?.runs ?? []) {
    for (let i = 0; i <= copied && steps <= MAX_STEPS; i++) {
      lengths.push(i < copied ? (lengths.at(-back) ?? 0) : run[3]);
      steps += total(lengths.slice(-1));
    }
  }
  if (!(steps <= MAX_STEPS)) throw new Error(`it has more than ${MAX_STEPS} steps`);
  const outer = new Set<string | null>([null]);
  for (const { id, parent } of folds) {
    if (!outer.has(parent) || outer.has(id) || !id) throw new Error("its groups do not nest");
    outer.add(id);
  }
  return scene;
}
