"""What each exported format says, and which files a call writes."""

import contextlib
import io
import math
import os
from xml.etree import ElementTree

import matplotlib
import pygraphviz
import pytest
import torch
from PIL import Image
from pypdf import PdfReader
from torch import nn

import nbtensor as nt
from nbtensor.export import fallback_picture
from nbtensor.export.text_metrics import format_number

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def tape():
    w, x = torch.tensor(2.0, requires_grad=True), torch.tensor(-3.5)
    with nt.GradientTape() as tape:
        z = w * x
        loss = z + w**3
        loss.backward()
    return tape


def exported(tape, format, **options):
    tape.export(file := io.BytesIO(), format=format, **options)
    return file.getvalue()


def svg_words(content):
    return [element.text for element in ElementTree.fromstring(content).iter(f"{SVG}text")]


def words(tape, format, **options):
    """Each piece of text that a reader of the file would see."""
    content = exported(tape, format, **options)
    if format == "pdf":
        pieces = []
        PdfReader(io.BytesIO(content)).pages[0].extract_text(
            visitor_text=lambda text, *_: pieces.append(text)
        )
        return " ".join(" ".join(pieces).split())
    if format == "dot":
        content = pygraphviz.AGraph(string=content.decode()).draw(format="svg", prog="dot")
    return "\n".join(svg_words(content))


@pytest.mark.parametrize("format", ["svg", "pdf", "dot"])
def test_a_picture_has_names_values_and_gradients(tape, format):
    said = words(tape, format)
    assert {"w", "z", "loss", "-3.5", "-7", "8.5"} <= set(said.split())
    assert "Backward 3 of 3 · mul" in said


@pytest.mark.parametrize("format", ["svg", "dot"])
def test_what_a_step_has_not_reached_is_hidden(tape, format):
    assert set(words(tape, format, step=0).split()) == {"Start", "w", "leaf", "2", "x", "input", "-3.5"}
    assert "loss" not in words(tape, format, step=2).splitlines() and "∇" not in words(tape, format, step=3)


def test_contributions_travel_and_add_up(tape):
    assert {"12", "12 + …"} <= set(svg_words(exported(tape, "svg", step=5)))
    assert "12 − 3.5 = 8.5" in svg_words(exported(tape, "svg"))


def test_a_sum_that_the_tape_did_not_keep_only_counts_its_terms():
    w = torch.ones(100, 100, requires_grad=True)
    with nt.GradientTape(max_bytes=0) as tape:
        (w * 3 + w).sum().backward()
    assert "sum of 2" in svg_words(exported(tape, "svg"))


def test_depth_unfolds_modules_and_tensors_have_heat_maps():
    model, x = nn.Sequential(nn.Linear(3, 7), nn.Tanh()), torch.randn(8, 3)
    with nt.GradientTape() as tape:
        model(x).sum().backward()
    folded, opened = (exported(tape, "svg", depth=depth) for depth in (0, 1))
    assert "2 ops" in svg_words(folded) and "tanh" not in svg_words(folded)
    assert {"tanh", "model.0.weight", "7 × 3"} <= set(svg_words(opened))
    # x has no gradient. The weight, the bias and two results have, and two contributions are on their way.
    assert len(ElementTree.fromstring(opened).findall(f"{SVG}image")) == 1 + 2 * 4 + 2


@pytest.mark.parametrize("format", ["svg", "dot"])
def test_a_few_numbers_are_written_out(format):
    w = torch.tensor([[1.5, -2.0], [30.0, 4.0]], requires_grad=True)
    with nt.GradientTape() as tape:
        (w @ torch.tensor([0.25, 7.0])).sum().backward()
    said = " ".join(words(tape, format).split())
    assert all(numbers in said for numbers in ("1.5 -2 30 4", "0.25 7 0.25 7", "-13.6 35.5"))


@pytest.mark.parametrize("shape", [(6, 6), (1, 6), (6,), (6, 1)])
def test_a_small_tensor_has_a_line_of_numbers_for_each_row(shape):
    w = torch.arange(1.0, 37)[: math.prod(shape)].reshape(shape).requires_grad_()
    with nt.GradientTape() as tape:
        (w**2).sum().backward()
    content = exported(tape, "svg")
    lines = [line.split() for line in svg_words(content)]
    for row in (*torch.atleast_2d(w), *torch.atleast_2d(w.grad)):
        assert [f"{number:g}" for number in row.tolist()] in lines
    assert b"<image" not in content and b"White is 0" not in content


def test_heat_maps_have_a_key_and_a_row_is_a_strip():
    w = torch.tensor([3.0, -3.0] * 20, requires_grad=True)
    with nt.GradientTape() as tape:
        w.dot(w.detach() * 2).backward()
    content = exported(tape, "svg")
    assert {"±3", "±6", "value  −", "gradient  −"} <= set(svg_words(content))
    first = ElementTree.fromstring(content).find(f"{SVG}image")
    assert float(first.get("width")) > 3 * float(first.get("height"))


def test_faults_are_marked():
    x = torch.tensor([-1.0, 1.0])
    with contextlib.suppress(RuntimeError), nt.GradientTape() as tape:
        x.log() @ torch.ones(3)
    assert "inconsistent tensor size" in exported(tape, "svg").decode()
    assert {"NaN", "failed", "RuntimeError", "(2), (3)"} <= set(svg_words(exported(tape, "svg")))


@pytest.mark.filterwarnings("ignore:No installed font")
@pytest.mark.parametrize("format", ["svg", "pdf", "dot"])
@pytest.mark.parametrize("name", ['<b>"a"&amp;</b>', r"\N\l\frac{$x$}\\", "größe λ вес", "權重"])
def test_a_name_stays_text(tape, format, name):
    tape["z"].name = name
    assert name in words(tape, format)


@pytest.mark.parametrize("format", ["svg", "pdf", "dot"])
def test_control_characters_corrupt_no_file(tape, format):
    tape["z"].name = "a\x00\x1b\n\udc80b"
    assert "a\ufffd\ufffd\ufffdb" in words(tape, format).replace(" ", "")


def test_a_png_has_the_viewers_colours_whatever_matplotlibs_settings(tape):
    plain = exported(tape, "png")
    with matplotlib.rc_context({"text.usetex": True, "savefig.bbox": "tight", "figure.facecolor": "black"}):
        assert exported(tape, "png") == plain
    colours = {colour for _, colour in Image.open(io.BytesIO(plain)).convert("RGB").getcolors(10**6)}
    assert {(255, 255, 255), (0x16, 0x62, 0xD4), (0xBD, 0x4A, 0x06)} <= colours


def test_a_png_needs_no_fonts_and_no_programs(fresh_python, tmp_path):
    (tmp_path / "fonts.conf").write_text("<fontconfig/>")
    printed = fresh_python(f"""
        import os
        os.environ.update(FONTCONFIG_FILE={str(tmp_path / "fonts.conf")!r}, PATH="")
        import torch, nbtensor as nt
        from matplotlib import font_manager, get_data_path
        from PIL import Image
        fonts = font_manager.fontManager.ttflist
        fonts[:] = [font for font in fonts if font.fname.startswith(get_data_path())]
        with nt.GradientTape() as tape:
            torch.tensor(1.0)
        (name,) = tape.export({str(tmp_path / "a.png")!r})
        print((26, 30, 38) in dict(map(reversed, Image.open(name).convert("RGB").getcolors(10**6))))
    """)
    assert printed == "True\n"


def test_each_step_gets_a_file_in_one_layout(tape, tmp_path):
    names = tape.export(tmp_path / "w.SVG", step="all")
    assert names == sorted(map(str, tmp_path.iterdir())) == [str(tmp_path / f"w-{n}.SVG") for n in range(7)]
    roots = [ElementTree.parse(name).getroot() for name in names]
    assert len({root.get("viewBox") for root in roots}) == 1
    places = [
        (e.text, e.get("x"), e.get("y")) for root in roots for e in root if e.text in ("w", "z", "loss")
    ]
    assert len(set(places)) == 3 < len(places)


def test_graphviz_gives_each_steps_source_one_layout(tape):
    def layout(step):
        graph = pygraphviz.AGraph(string=exported(tape, "dot", step=step).decode())
        graph.layout("dot")
        return [node.attr["pos"] for node in graph]

    assert layout(0) == layout(4) == layout(6)


def test_a_path_may_say_where_the_step_goes(tape, tmp_path):
    tape.export(tmp_path / "{a}{step:02d}.png", step=[1, -1])
    assert sorted(os.listdir(tmp_path)) == ["{a}01.png", "{a}06.png"]
    assert len({Image.open(path).size for path in tmp_path.iterdir()}) == 1
    assert len(tape.export(tmp_path / "{step}.dot")) == 7


def test_a_pdf_has_a_page_for_each_step(tape):
    pages = PdfReader(io.BytesIO(exported(tape, "pdf", step=range(3)))).pages
    assert [page.extract_text().split()[0] for page in pages] == ["Start", "Forward", "Forward"]


def test_a_loaded_tape_exports_like_the_original_to_any_place(tape, tmp_path, memory):
    tape.save(tmp_path / "run.nbtape")
    nt.load(tmp_path / "run.nbtape").export("memory://run.svg")
    with open(tmp_path / "run.svg", "wb") as file:
        tape.export(file)
    assert memory.cat("run.svg") == (tmp_path / "run.svg").read_bytes()


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("a.gif", {}, r"a\.gif.*\.svg, \.png"),
        ("a.nbtape", {}, "tape.save"),
        ("a.svg", {"format": "gif"}, "as 'gif'"),
        ("a.svg", {"step": 7}, "step must be a whole number from -7 to 6"),
        ("a.svg", {"step": [0, 1.5]}, "step must be"),
        ("a.svg", {"step": "last"}, "step must be"),
        ("a.svg", {"step": []}, "not 0"),
        ("a.svg", {"step": [0] * 2001}, "2,000 pictures"),
        ("a.svg", {"depth": -1}, "depth must be"),
        ("a.svg", {"explain": "yes"}, "explain must be True or False"),
        ("a.dot", {"explain": True}, "Graphviz cannot set formulas"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(tape, tmp_path, name, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        tape.export(tmp_path / name, **options)
    assert os.listdir(tmp_path) == []


def test_an_empty_tape_exports():
    with nt.GradientTape() as tape:
        pass
    assert words(tape, "svg") == words(tape, "dot") == words(tape, "pdf") == "Start"


@pytest.mark.parametrize(
    ("number", "text"),
    [
        (0.66403, "0.664"),
        (1234.5, "1234"),
        (999.9, "1000"),
        (1e-7, "1e-7"),
        (2.5e9, "2.5e9"),
        ([1, -0.5], "1-0.5j"),
    ],
)
def test_numbers_are_written_as_in_the_viewer(number, text):
    assert format_number(number) == text


def test_a_small_tapes_fallback_picture_is_its_export_and_is_small(tape):
    assert fallback_picture.fallback_svg(tape._read()).encode() == exported(tape, "svg")
    assert len(fallback_picture.fallback_svg(tape._read())) < 10_000


def test_a_fallback_picture_drops_detail_to_stay_within_its_bytes(monkeypatch):
    x = torch.randn(30, 30)
    with nt.GradientTape() as tape:
        x.sin().cos()
    monkeypatch.setattr(fallback_picture, "MAX_BYTES", len(fallback_picture.fallback_svg(tape._read())) - 1)
    coarse = fallback_picture.fallback_svg(tape._read())
    assert "<image" in coarse
    monkeypatch.setattr(fallback_picture, "MAX_BYTES", len(coarse) - 1)
    bare = fallback_picture.fallback_svg(tape._read())
    assert "<image" not in bare and "cos" in svg_words(bare)
    monkeypatch.setattr(fallback_picture, "MAX_BYTES", 1000)
    assert "too large" in svg_words(fallback_picture.fallback_svg(tape._read()))[0]
