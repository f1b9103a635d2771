/** Builds the viewer for the widget and for web pages. */

import { writeFile } from "node:fs/promises";
import { join } from "node:path";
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
await writeFile(join(outdir, "THIRD-PARTY.txt"), await licences());
