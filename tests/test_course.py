"""The tour and the lessons run, their solutions are right, and their prose is true of their cells."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parent.parent / "notebooks"
LESSONS = sorted(FOLDER.glob("[0-9]*.ipynb"))
PRETRAINED = FOLDER / "11-inside-attention.ipynb"
NOTEBOOKS = [FOLDER / "tour.ipynb", *LESSONS]
#: A solution's code, or the assertions that a comment makes about the prose around it.
CODE_IN_PROSE = re.compile(r"^(?:```python|<!-- claims)\n(.*?)^(?:```|-->)", re.MULTILINE | re.DOTALL)
ROUNDS_TO = """
def rounds_to(numbers, printed):
    import torch

    numbers = torch.as_tensor(numbers, dtype=torch.float64).flatten().tolist()
    pairs = zip(numbers, printed.split(), strict=True)
    return all(round(number, len(text.partition(".")[2])) == float(text) for number, text in pairs)
"""


def read(path):
    return nbformat.read(path, as_version=4)


def run(notebook):
    """Runs the cells, with the code in the prose where it stands. Raises if any of it does."""
    sources = [ROUNDS_TO]
    for cell in notebook.cells:
        sources += [cell.source] if cell.cell_type == "code" else CODE_IN_PROSE.findall(cell.source)
    whole = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    NotebookClient(whole, kernel_name="python3", timeout=600).execute()
    return [output for cell in whole.cells for output in cell.outputs]


def printed(outputs, stream):
    return "".join(output.text for output in outputs if output.get("name") == stream)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_with_its_solutions_and_claims_and_downloads_nothing(path, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    outputs = run(read(path))
    assert printed(outputs, "stderr") == ""
    assert any("application/vnd.jupyter.widget-view+json" in output.get("data", {}) for output in outputs)
    assert ("could not be downloaded" in printed(outputs, "stdout")) == (path == PRETRAINED)


def test_the_attention_lessons_claims_hold_of_the_pretrained_model():
    assert "could not be downloaded" not in printed(run(read(PRETRAINED)), "stdout")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_kept_without_outputs_and_its_links_lead_somewhere(path):
    notebook = read(path)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    assert set(notebook.metadata) == {"kernelspec", "language_info"}
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    links = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"<!--.*?-->", "", prose, flags=re.DOTALL))
    assert [link for link in links if not (FOLDER / link).exists()] == []


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_each_exercise_has_a_folded_solution_that_asserts_its_answer(path):
    exercises = "\n".join(cell.source for cell in read(path).cells).partition("## Exercises")[2]
    solutions = re.findall(r"<details>.*?```python\n(.*?)```.*?</details>", exercises, re.DOTALL)
    assert len(solutions) == len(re.findall(r"^\*\*\d\.\*\*", exercises, re.MULTILINE)) > 0
    assert all("assert" in solution for solution in solutions)
