"""The course as static pages, opened from disk with the network off."""

import subprocess
import sys
from pathlib import Path

from playwright.sync_api import expect

from .lab import Viewer

ROOT = Path(__file__).parents[2]


def test_a_lesson_has_its_maths_viewers_and_solutions_with_no_kernel(browser, tmp_path):
    lessons = [*ROOT.glob("notebooks/02-*.ipynb"), *ROOT.glob("notebooks/03-*.ipynb")]
    subprocess.run([sys.executable, ROOT / "scripts" / "build_site.py", tmp_path, *lessons], check=True)
    with browser.new_context(offline=True) as context:
        page, surprises = context.new_page(), []
        page.on("pageerror", surprises.append)
        page.on("requestfailed", surprises.append)
        page.goto((tmp_path / "index.html").as_uri())

        page.get_by_role("link", name="2. Recording a tape").click()
        expect(page.locator(".nbtensor")).to_have_count(5)
        first, live = Viewer(page.locator(".nbtensor").first), Viewer(page.locator(".nbtensor").last)
        first.press("Go to start")
        first.press("Step forward")
        expect(first.caption).to_contain_text("Forward 1 of 3")
        expect(live.caption).to_contain_text("Backward 3 of 3")
        solution = page.locator("details").first
        expect(solution.locator("pre")).to_be_hidden()
        solution.get_by_text("Solution").click()
        expect(solution.locator("pre")).to_be_visible()

        page.get_by_role("link", name="3. The chain rule").click()
        expect(page.locator(".prose .katex-display").first).to_be_visible()
        assert "$" not in "".join(page.locator(".prose").all_inner_texts())
        assert page.locator(".katex-error").count() == 0
        expect(page.get_by_text("Question 1 of 5")).to_be_visible()
    assert surprises == []
