"""The manual runs as it is written."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import nbtensor as nt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def run(notebook):
    """Raises if a cell does."""
    NotebookClient(notebook, kernel_name="python3", timeout=300).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs_from_top_to_bottom(page):
    outputs = run(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, code_of(page)))))
    assert [output for output in outputs if output.get("name") == "stderr"] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    prose = "".join(page.read_text(encoding="utf-8").split("```")[::2])
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    classes = nt.GradientTape, nt.ForwardAccumulator, nt.Session
    members = [name for cls in classes for name in dir(cls) if not name.startswith("_")]
    assert [name for name in nt.__all__ if f"nt.{name}" not in reference] == []
    assert [name for name in members if not re.search(rf"[`.]{name}\b", reference)] == []
