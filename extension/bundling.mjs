/** What the viewer's build and the JupyterLab extension's have in common. */

import { createHash } from "node:crypto";
import { globSync, readFileSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { build, transform } from "esbuild";
import { notices } from "./notices.mjs";

export const root = fileURLToPath(new URL(".", import.meta.url));
const digest = createHash("sha256");
for (const file of globSync(["src/**/*.*", "package-lock.json"], { cwd: root }).sort())
  digest.update(readFileSync(join(root, file)));
const define = { BUILD: JSON.stringify(digest.digest("hex").slice(0, 16)) };
const common = { absWorkingDir: root, bundle: true, minify: true, target: "es2022", metafile: true, define };
const bundled = [];
const minified = {};

/** Faces that no rule uses. They are 130 kB, and a system font stands in if a user's rule asks for one. */
const UNUSED_FACES =
  /@font-face\{[^}]*KaTeX_(Fraktur|Script|Typewriter|\w+-BoldItalic|(Main|SansSerif)-Italic|(Caligraphic|SansSerif)-Bold)[^}]*\}/g;

/** KaTeX offers each font in three formats, and every browser that runs the viewer reads the first. */
const woff2Only = {
  name: "woff2-only",
  setup(plugin) {
    plugin.onLoad({ filter: /katex\.min\.css$/ }, async ({ path }) => ({
      contents: (await readFile(path, "utf8"))
        .replace(UNUSED_FACES, "")
        .replace(/,url\([^)]+\.(woff|ttf)\) format\("\w+"\)/g, ""),
      loader: "css",
    }));
  },
};

/** `import text from "./file?text"` gives a script's text, or a style sheet's with its fonts inlined. */
const asText = {
  name: "as-text",
  setup(plugin) {
    plugin.onResolve({ filter: /\?text$/ }, async ({ path, kind, resolveDir }) => {
      const found = await plugin.resolve(path.replace(/\?text$/, ""), { kind, resolveDir });
      return { path: found.path, errors: found.errors, namespace: "text" };
    });
    plugin.onLoad({ filter: /\.css$/, namespace: "text" }, async ({ path }) => {
      const loader = { ".woff2": "dataurl", ".svg": "dataurl" };
      const options = { entryPoints: [path], loader, plugins: [woff2Only], write: false };
      const { outputFiles, metafile } = await build({ ...common, ...options });
      bundled.push(...Object.keys(metafile.inputs));
      return { contents: outputFiles[0].text, loader: "text" };
    });
    plugin.onLoad({ filter: /\.js$/, namespace: "text" }, async ({ path }) => {
      minified[path] ??= readFile(path, "utf8").then((code) => transform(code, { minify: true }));
      return { contents: (await minified[path]).code, loader: "text" };
    });
  },
};

export async function bundle({ plugins = [], ...options }) {
  const { metafile } = await build({
    ...common,
    ...options,
    plugins: [asText, ...plugins],
    logLevel: "warning",
  });
  bundled.push(...Object.keys(metafile.inputs));
}

/** The licences of all that has been bundled. */
export const licences = () => notices(root, bundled);
