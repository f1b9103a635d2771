import { readdir, readFile } from "node:fs/promises";
import { join } from "node:path";

/** What a package's own licence file leaves unsaid. */
const REMARKS = {
  elkjs: "It is included unchanged. Its source code is at https://github.com/kieler/elkjs.",
  katex: "KaTeX's fonts, from https://github.com/KaTeX/katex-fonts, are included too.",
};

/** The licence of each package that one of the bundled `files` comes from. */
export async function notices(root, files) {
  const names = files.flatMap(
    (file) => file.match(/.*node_modules[\\/]((?:@[^\\/]+[\\/])?[^\\/]+)/)?.[1] ?? [],
  );
  const sections = [...new Set(names)].sort().map(async (name) => {
    const folder = join(root, "node_modules", name);
    const { version, license } = JSON.parse(await readFile(join(folder, "package.json"), "utf8"));
    const file = (await readdir(folder)).find((entry) => /^licen[cs]e/i.test(entry));
    if (!file) throw new Error(`${name} is in the bundle, but has no licence file`);
    const text = await readFile(join(folder, file), "utf8");
    return [`${name} ${version} (${license})`, REMARKS[name], text.trim()].filter(Boolean).join("\n\n");
  });
  const opening = "The viewer of nbtensor includes the following software and fonts.";
  return `${[opening, ...(await Promise.all(sections))].join(`\n\n${"=".repeat(80)}\n\n`)}\n`;
}
