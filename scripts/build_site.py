"""Runs the tour and the lessons, and writes them as web pages that need no kernel and no network.

python scripts/build_site.py FOLDER [notebook ...]
"""

import argparse
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import jinja2
import nbformat
from nbclient import NotebookClient
from nbconvert.filters import markdown2html_mistune
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from nbtensor.common.assets import STATIC
from nbtensor.view.saved.bundle import MIME

ROOT = Path(__file__).parent.parent
SOURCES = Path(__file__).parent / "site"
KATEX = ROOT / "extension" / "node_modules" / "katex" / "dist"
ASSETS = [STATIC / "page.js", STATIC / "THIRD-PARTY.txt", SOURCES / "site.css"]
ASSETS += [KATEX / "katex.min.css", KATEX / "katex.min.js", KATEX / "contrib" / "auto-render.min.js"]
LIVE = re.compile(r"%%tape --live (\w+)")


@dataclass(frozen=True)
class Page:
    path: Path
    notebook: nbformat.NotebookNode

    @property
    def title(self) -> str:
        return self.notebook.cells[0].source.splitlines()[0].removeprefix("# ")

    @property
    def summary(self) -> str:
        return self.notebook.cells[0].source.split("\n\n")[1]


def run(notebook: nbformat.NotebookNode) -> None:
    """A live cell runs only as somebody steps, so its page gets the tape of the finished program."""
    client = NotebookClient(notebook, kernel_name="python3", timeout=600)
    with client.setup_kernel():
        for index, cell in enumerate(notebook.cells):
            client.execute_cell(cell, index)
            if live := LIVE.match(source := cell.source):
                cell.source = f"while not {live[1]}.finished:\n    {live[1]}.resume()\n{live[1]}.tape"
                client.execute_cell(cell, index)
                cell.source = source


def prose(markdown: str) -> str:
    markdown = re.sub(r"<!--.*?-->", "", markdown, flags=re.DOTALL)
    return str(markdown2html_mistune(re.sub(r"(\]\([\w-]+)\.ipynb", r"\1.html", markdown)))


def code(source: str) -> str:
    return str(highlight(source, PythonLexer(), HtmlFormatter()))


def build(folder: Path, paths: list[Path]) -> None:
    (folder / "assets" / "fonts").mkdir(parents=True, exist_ok=True)
    for asset in ASSETS:
        shutil.copy(asset, folder / "assets")
    for font in KATEX.glob("fonts/*.woff2"):
        shutil.copy(font, folder / "assets" / "fonts")
    colours = HtmlFormatter(style="xcode").get_style_defs(".highlight")
    (folder / "assets" / "code.css").write_text(colours, encoding="utf-8")

    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(SOURCES), autoescape=True, trim_blocks=True)
    templates.filters.update(prose=prose, code=code)
    pages = [Page(path, nbformat.read(path, as_version=4)) for path in paths]
    templates.get_template("index.html").stream(pages=pages).dump(str(folder / "index.html"))
    for page in pages:
        print(page.title, flush=True)
        run(page.notebook)
        shutil.copy(page.path, folder)
        html = templates.get_template("notebook.html").stream(page=page, tape=MIME, live=LIVE)
        html.dump(str(folder / f"{page.path.stem}.html"))


if __name__ == "__main__":
    course = [ROOT / "notebooks" / "tour.ipynb", *sorted(ROOT.glob("notebooks/[0-9]*.ipynb"))]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("notebooks", type=Path, nargs="*", default=course)
    arguments = parser.parse_args()
    build(arguments.folder, arguments.notebooks)
    print(f"Open {arguments.folder / 'index.html'}")
