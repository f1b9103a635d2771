import { readFile } from "node:fs/promises";
import { fileURLToPath } from "node:url";
import { build } from "esbuild";

const root = fileURLToPath(new URL(".", import.meta.url));
const common = { absWorkingDir: root, bundle: true, minify: true, target: "es2022" };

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
      const { outputFiles } = await build({ ...common, entryPoints: [path], loader, write: false });
      return { contents: outputFiles[0].text, loader: "text" };
    });
    plugin.onLoad({ filter: /\.js$/, namespace: "text" }, async ({ path }) => ({
      contents: await readFile(path, "utf8"),
      loader: "text",
    }));
  },
};

await build({
  ...common,
  entryPoints: { viewer: "src/hosts/widget.ts", loader: "src/hosts/loader.ts" },
  outdir: "../nbtensor/static",
  format: "esm",
  plugins: [asText],
  logLevel: "warning",
});
