import re

import pytest
from playwright.sync_api import expect

from .lab import NOTEBOOK, Viewer, chromium, open_lab

expect.set_options(timeout=30_000)

SETUP = """
%load_ext nbtensor
import torch
from torch import nn
import nbtensor as nt
"""


@pytest.fixture(scope="session")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def shared_lab(browser):
    with open_lab(browser=browser) as lab:
        lab.run(SETUP, viewers=0)
        yield lab


@pytest.fixture
def lab(shared_lab):
    shared_lab.errors.clear()
    yield shared_lab
    assert shared_lab.errors == []


@pytest.fixture
def neuron(lab):
    """The viewer of seven scalar ops, in which `w` is used twice."""
    return lab.run(
        """
        x = torch.tensor(1.5)
        w = torch.tensor(0.8, requires_grad=True)
        b = torch.tensor(-0.4, requires_grad=True)
        """,
        """
        %%tape
        z = w * x + b
        y = torch.tanh(z)
        error = (y - 1) ** 2
        loss = error + w ** 2
        loss.backward()
        """,
    )


@pytest.fixture
def network(lab):
    """The viewer of nested modules, of which "model.1" is folded, on a batch of matrices."""
    return lab.run(
        """
        model = nn.Sequential(nn.Linear(12, 16), nn.Sequential(nn.ReLU(), nn.Linear(16, 3)))
        batch = torch.arange(3 * 8 * 12.0).view(3, 8, 12)
        with nt.GradientTape() as tape:
            loss = model(batch).sum()
            loss.backward()
        tape.show(depth=1)
        """
    )


@pytest.fixture
def page(browser):
    context = browser.new_context(offline=True, viewport={"width": 1200, "height": 900})
    page, surprises = context.new_page(), []
    page.on("pageerror", surprises.append)
    page.on("dialog", surprises.append)
    page.on(
        "request", lambda request: re.match("file:|blob:|data:", request.url) or surprises.append(request)
    )
    yield page
    context.close()
    assert surprises == []


@pytest.fixture
def show(page, tmp_path):
    def show(tape, fragment="", **options):
        tape.export(tmp_path / "tape.html", **options)
        page.goto("about:blank")
        page.goto((tmp_path / "tape.html").as_uri() + fragment)
        page.locator(".nbtensor").wait_for()
        return Viewer(page.locator(".nbtensor"))

    return show


@pytest.fixture
def opened(lab):
    """Opens a document beside the shared notebook, with no kernel, and returns its element."""

    def open_document(name):
        lab.command("docmanager:open", path=name, kernelPreference={"shouldStart": False, "canStart": False})
        return lab.page.locator(f"[id={lab.page.evaluate(f'{NOTEBOOK}.id')!r}]")

    yield open_document
    lab.page.evaluate(
        """() => [...window.jupyterapp.shell.widgets("main")]
            .filter(widget => widget.context && widget.context.path !== "notebook.ipynb")
            .forEach(widget => { widget.sessionContext?.shutdown(); widget.dispose(); })"""
    )
    lab.command("docmanager:open", path="notebook.ipynb")
    # ipywidgets throws this for any notebook that has no kernel.
    lab.errors[:] = [error for error in lab.errors if "null (reading 'kernel')" not in error]
