"""With `explain=True`, each picture is a slide with its step's rule."""

import io
from xml.etree import ElementTree

import pytest
import torch
from PIL import Image
from pypdf import PdfReader
from torch import nn

import nbtensor as nt
from nbtensor.cli import main
from nbtensor.export.shapes import Glyph
from nbtensor.export.typeset import strictly_typeset, typeset
from nbtensor.view.explanations import Explainer

SVG = "{http://www.w3.org/2000/svg}"


def exported(tape, format="svg", **options):
    tape.export(file := io.BytesIO(), format=format, explain=True, **options)
    return file.getvalue()


def texts(tape, step):
    return list(ElementTree.fromstring(exported(tape, step=step)).iter(f"{SVG}text"))


def formulas(tape, step):
    """The text that lies over a slide's typeset formulas."""
    return "".join(one.text for one in texts(tape, step) if one.get("fill") == "none").replace("−", "-")


def row(tensor):
    return "[" + " ".join(f"{number:.3g}" for number in tensor.tolist()) + "]"


@pytest.fixture
def tape():
    z, weights = torch.tensor([1.0, -0.5, 0.2], requires_grad=True), torch.tensor([2.0, 0.5, -1.0])
    with nt.GradientTape() as tape:
        p = z.softmax(0)
        loss = p @ weights
        loss.backward()
    return tape


def test_a_backward_slide_has_the_rule_with_torchs_numbers(tape):
    z, weights = torch.tensor([1.0, -0.5, 0.2], requires_grad=True), torch.tensor([2.0, 0.5, -1.0])
    (grad,) = torch.autograd.grad(z.softmax(0) @ weights, z)
    said = formulas(tape, -1)
    assert said.startswith("∂loss/∂z=p⊙(∂loss/∂p-")
    assert f"={row(z.softmax(0))}⊙({row(weights)}-" in said and said.endswith(f"={row(grad)}")


def test_a_forward_slide_has_its_values_and_the_rule_to_come_but_no_gradient(tape):
    said = [" ".join(one.text.split()) for one in texts(tape, 1)]
    assert said.count(row(tape["p"].data)[1:-1]) == 2 and "softmax(z, 0) → p" in said
    assert formulas(tape, 1).startswith("∂loss/∂z=") and "[" not in formulas(tape, 1)


def test_turns_are_subscripts_on_cards_and_in_rules():
    w, h = torch.tensor(0.5, requires_grad=True), torch.tensor(2.0)
    with nt.GradientTape() as tape:
        for _ in range(3):
            h = h * w
        loss = h.sin()
        loss.backward()
    assert "∂loss/∂w+=∂loss/∂h_2·h_1" in formulas(tape, -2)
    page = PdfReader(io.BytesIO(exported(tape, "pdf"))).pages[0].extract_text()
    assert all(name in page for name in ("h₀", "h₁", "h₂", "h₃", "∂loss/∂w"))


def test_slides_have_one_size_and_each_is_as_it_would_be_alone(tape, tmp_path):
    names = tape.export(tmp_path / "a.svg", step="all", explain=True)
    assert {ElementTree.parse(name).getroot().get("viewBox") for name in names} == {"0 0 1280 720"}
    assert (tmp_path / "a-3.svg").read_bytes() == exported(tape, step=3)
    assert Image.open(io.BytesIO(exported(tape, "png"))).size == (3200, 1800)


def test_a_long_rule_stays_on_its_slide():
    norm, x = nn.BatchNorm1d(6), torch.randn(6, 6, requires_grad=True)
    with nt.GradientTape() as tape:
        norm(x).sin().sum().backward()
    root = ElementTree.fromstring(exported(tape))
    places = [use.get("transform").split("(")[1].split(")")[0].split() for use in root.iter(f"{SVG}use")]
    width, height = float(root.get("width")), float(root.get("height"))
    assert places and all(0 < float(x) < width and 0 < float(y) < height for x, y in places)


def test_a_large_tensors_rule_has_shapes_and_heat_maps():
    layer, x = nn.Linear(20, 30, bias=False), torch.randn(10, 20)
    with nt.GradientTape() as tape:
        layer(x).sum().backward()
    assert formulas(tape, -1).endswith("=[30×20]")
    assert "passed on" in [one.text for one in texts(tape, -1)]


def test_the_command_line_makes_the_same_slides_from_a_file(tape, tmp_path):
    tape.save(tmp_path / "run.nbtape")
    assert main(["export", str(tmp_path / "run.nbtape"), str(tmp_path / "a.svg"), "--explain"]) == 0
    assert (tmp_path / "a.svg").read_bytes() == exported(tape)


def test_a_web_page_opens_at_the_chain_rule(tape):
    tape.export(plain := io.BytesIO(), format="html")
    assert exported(tape, "html") != plain.getvalue()


@pytest.mark.parametrize("name", ['<b>"a"&amp;</b>', r"\frac{$x$}\\%", "a==b", "größe", "權重"])
def test_a_name_stays_text_in_a_formula(tape, name):
    tape["z"].name = name
    assert name in formulas(tape, -1) and r"\partial" not in exported(tape).decode()


def test_a_rule_that_raises_loses_only_its_own_working(tape, monkeypatch):
    monkeypatch.setattr(Explainer, "explain", lambda *_: 1 / 0)
    said = [one.text for one in texts(tape, -1)]
    assert "loss" in said and "The rule of softmax could not be worked out: ZeroDivisionError." in said


def test_latex_that_cannot_be_set_is_written_as_it_is():
    latex = r"\frac{a}{1+" * 30 + "b" + "}" * 30
    with pytest.raises(ValueError, match="nested too deeply"):
        strictly_typeset(latex, 9000)
    assert [shape.text for shape in typeset(latex, 9000)[0].shapes()] == [latex]


def test_a_wide_fraction_is_broken_and_not_shrunk():
    def sizes(room):
        (block,) = strictly_typeset(r"\frac{" + "+".join("abcdefghij") + "}{y + z}", room)
        assert block.width <= room
        said = "".join(getattr(shape, "text", "") for shape in block.shapes())
        return said, min(shape.scale for shape in block.shapes() if isinstance(shape, Glyph))

    (said, scale), (_, whole) = sizes(150), sizes(1000)
    assert said == "(a+b+c+d+e+f+g+h+i+j)/(y+z)" and scale > 0.8 * whole


def test_the_typesetter_is_loaded_only_for_formulas(fresh_python):
    printed = fresh_python("""
        import io, sys, torch, nbtensor as nt
        with nt.GradientTape() as tape:
            torch.ones(2, requires_grad=True).sum().backward()
        for explain in False, True:
            tape.export(io.BytesIO(), format="svg", explain=explain)
            print(sorted({"ziamath", "latex2mathml"} & set(sys.modules)))
    """)
    assert printed == "[]\n['latex2mathml', 'ziamath']\n"
