/** Builds the JupyterLab extension into dist/, which can serve as a Jupyter data directory. */

import { execFileSync } from "node:child_process";
import { readdir, readFile, rm, writeFile } from "node:fs/promises";
import { createRequire } from "node:module";
import { join, relative, sep } from "node:path";
import { bundle, licences, root } from "./bundling.mjs";

/** `import files from "course:"` gives each file under notebooks/ in base64, by its path. */
const course = {
  name: "course",
  setup(plugin) {
    plugin.onResolve({ filter: /^course:$/ }, () => ({ path: "notebooks", namespace: "course" }));
    plugin.onLoad({ filter: /^/, namespace: "course" }, async () => {
      const [folder, files] = [join(root, "../notebooks"), {}];
      for (const entry of await readdir(folder, { recursive: true, withFileTypes: true })) {
        const path = join(entry.parentPath, entry.name);
        const parts = relative(folder, path).split(sep);
        if (entry.isFile() && !parts.some((part) => /^(\.|__)/.test(part)))
          files[parts.join("/")] = await readFile(path, "base64");
      }
      return { contents: JSON.stringify(files), loader: "json" };
    });
  },
};

const outdir = join(root, "lab/dist");
await rm(outdir, { recursive: true, force: true });
await bundle({
  entryPoints: ["src/hosts/lab/index.ts", "src/hosts/lab/mime.ts"],
  outdir,
  format: "esm",
  splitting: true,
  external: ["@jupyterlab/*", "@lumino/*"],
  plugins: [course],
});

const { resolve } = createRequire(import.meta.url);
const builder = resolve("@jupyter/builder/lib/build-labextension.js");
const core = resolve("@jupyterlab/core-meta/core.package.json");
// It speaks only if it fails: its warnings are about the size and the wrapper of the layout library.
execFileSync(process.execPath, [builder, "--core-package-file", core, join(root, "lab")], {
  encoding: "utf8",
  stdio: "pipe",
});
await writeFile(join(root, "dist/labextensions/nbtensor/THIRD-PARTY.txt"), await licences());
