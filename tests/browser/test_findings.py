import pytest
from playwright.sync_api import expect

TOWNS = """
%%tape
towns = torch.tensor([[0.0, 1], [2, 3], [1, 5]], requires_grad=True)
road_km = torch.ones(3, 3) * 2
squared = (towns[:, None] - towns).square().sum(-1)
distance = squared.sqrt()
loss = (distance - road_km).square().mean()
loss.backward()
"""

CUBE = """
calls = []
class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        calls.append(x)
        ctx.save_for_backward(x)
        return x @ turn * x**2
    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.saved_tensors[0] ** 2
turn = torch.eye(2)
"""


def badge(viewer):
    return viewer.root.get_by_role("button", name="1 finding", exact=True)


def test_the_badge_leads_to_the_step_at_fault_and_lights_its_path(lab):
    viewer = lab.run(TOWNS)
    badge(viewer).click()
    expect(viewer.caption).to_contain_text("Backward 4 of 8 · sqrt")
    finding = viewer.panel.get_by_role("button", name="nan-backward")
    expect(finding).to_contain_text("no finite slope where squared is 0 (3 of 9 elements)")
    expect(finding).to_have_attribute("aria-pressed", "true")
    dimmed = viewer.root.locator("[data-dim=true] .nbt-title")
    expect(dimmed.get_by_text("road_km", exact=True)).to_have_count(1)
    expect(dimmed.get_by_text("squared", exact=True)).to_have_count(0)

    finding.click()
    expect(dimmed).to_have_count(0)
    viewer.press("Go to start")
    finding.click()
    expect(viewer.caption).to_contain_text("sqrt")


def test_a_custom_backward_is_run_again_only_by_its_button(lab):
    viewer = lab.run(CUBE, "%%tape\nCube.apply(torch.tensor([1.0, 2], requires_grad=True)).sum().backward()")
    viewer.tab("Findings")
    expect(viewer.panel).to_contain_text("No findings.")
    assert lab.ask("len(calls)") == "1"
    viewer.press("Check custom gradients")
    expect(viewer.panel).to_contain_text("The backward of Cube")
    expect(badge(viewer)).to_be_visible()


def test_a_long_tape_gets_its_badge_after_its_picture(lab):
    viewer = lab.run(
        """
        %%tape
        h = start = torch.tensor(1.0, requires_grad=True)
        for _ in range(600):
            h = 0.9 * h + 1
        h.backward()
        """
    )
    badge(viewer).click()
    expect(viewer.panel).to_contain_text("runs 600 times on the way back")


def test_a_cell_that_raises_shows_its_finding_beside_the_traceback(lab):
    cell = "%%tape\ny = torch.ones(2, requires_grad=True).exp()\ny += 1\ny.sum().backward()"
    with pytest.raises(AssertionError, match="modified by an inplace operation"):
        lab.run(cell)
    expect(lab.page.locator(".nbtensor-findings")).to_contain_text("y += 1 (line 3) overwrites y")
    assert [output["output_type"] for output in lab.outputs()][-2:] == ["display_data", "error"]


def test_the_parameters_tab_lists_first_what_does_not_learn(lab):
    viewer = lab.run(
        "net = torch.nn.Linear(2, 1)\noptimizer = torch.optim.SGD([net.weight], 0.1)",
        "%%tape\nnet(torch.ones(2)).backward()\noptimizer.step()",
    )
    viewer.tab("Parameters")
    expect(viewer.panel.locator("tbody tr")).to_contain_text(["net.biasnot stepped", "net.weightlearns"])
