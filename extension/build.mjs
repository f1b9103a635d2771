/** Builds the viewer for the widget and for web pages. */

import { readFile, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { gzipSync } from "node:zlib";
import { bundle, licences, root } from "./bundling.mjs";

const outdir = join(root, "../nbtensor/static");
await Promise.all([
  bundle({
    entryPoints: { viewer: "src/hosts/widget.ts", loader: "src/hosts/loader.ts" },
    outdir,
    format: "esm",
  }),
  // A page that was opened from a file may not import a module.
  bundle({ entryPoints: { page: "src/hosts/page.ts" }, outdir, format: "iife" }),
]);
const viewer = join(outdir, "viewer.js");
await writeFile(`${viewer}.gz`, gzipSync(await readFile(viewer), { level: 9 }));
await rm(viewer);
await writeFile(join(outdir, "THIRD-PARTY.txt"), await licences());
