import io

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from torch import nn

import nbtensor as nt
from nbtensor.common.stats import Sketch


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def value_of(tensor):
    """The value of `y`, whose gradient is twice itself."""
    x = tensor.clone().requires_grad_()
    with nt.GradientTape() as tape:
        y = x * 1
        y.abs().square().sum().backward()
    return tape[y]


def words(ax):
    """Drawing is what finds bad limits and bad text."""
    ax.figure.savefig(io.BytesIO(), format="svg")
    return [
        text
        for panel in ax.figure.axes
        for text in (panel.get_xlabel(), *(t.get_text() for t in panel.texts))
    ]


def line(ax, label):
    (found,) = (line for line in ax.lines if line.get_label() == label)
    return found


def test_a_scalar_is_a_bar_for_its_value_and_one_for_its_gradient():
    ax = value_of(torch.tensor(-1.5)).plot()
    assert [bar.get_width() for bar in ax.patches] == [-1.5, -3]


def test_a_vector_is_bars_and_what_is_not_finite_is_marked():
    top, bottom = value_of(torch.tensor([1.0, torch.nan, -2])).plot().figure.axes
    assert [bar.get_height() for bar in top.patches] == [1, 0, -2]
    assert [bar.get_height() for bar in bottom.patches] == [2, 0, -4]
    assert list(line(top, "NaN or infinite").get_xdata()) == [1]


def test_a_matrix_is_two_heat_maps_in_the_room_of_the_axes_given():
    matrix = torch.arange(6.0).view(2, 3) - 2
    figure, (other, ax) = pyplot.subplots(1, 2)
    assert value_of(matrix).plot(ax=ax) is ax
    assert np.array_equal(ax.images[0].get_array(), matrix)
    assert np.array_equal(figure.axes[-1].images[0].get_array(), 2 * matrix)
    assert ax.get_position().x0 > other.get_position().x1 and not other.has_data()


def test_a_large_tensor_keeps_its_spike():
    tensor = torch.zeros(3, 400, 300)
    tensor[2, 333, 7] = -9
    ax = value_of(tensor).plot()
    cells = ax.images[0].get_array()
    assert max(cells.shape) <= 256 and cells.min() == -9


@pytest.mark.parametrize(
    "tensor", [torch.ones(0, 3), torch.ones(2, 2, dtype=torch.cfloat), torch.ones(50).bfloat16()]
)
def test_odd_tensors_are_drawn_or_get_a_reason(tensor):
    ax = value_of(tensor).plot()
    assert ax.has_data() != any("Nothing to draw" in text for text in words(ax))


def test_a_sketch_is_drawn_as_its_thumbnail():
    value, thumbnail = value_of(torch.ones(20, 30)), torch.ones(2, 3)
    value.kept = Sketch(value.shape, value.dtype, torch.zeros(8), thumbnail, (10, 10))
    ax = value.plot()
    assert np.array_equal(ax.images[0].get_array(), thumbnail)
    assert ax.get_xlim() == (-0.5, 29.5)


def test_gradients_by_depth_are_torchs_norms():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.Linear(4, 1))
    with nt.GradientTape() as tape:
        model(torch.randn(5, 4)).sum().backward()
    ax = pyplot.subplots()[1]
    assert tape.plot_gradients(ax=ax) is ax
    depths, norms = line(ax, "leaves").get_data()
    assert list(norms) == pytest.approx([p.grad.norm().item() for p in model.parameters()])
    assert depths[0] == depths[1] < depths[2] == depths[3]
    assert line(ax, "results").get_ydata()[-1] == 1
    named = {text.get_text(): text.xy[1] for text in ax.texts}
    assert named["model.2.bias"] == 5 and named["model.0.weight"] == norms[0]


def test_zero_and_nan_gradients_stand_on_the_edges():
    a, b = torch.zeros(2, requires_grad=True), torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        (a.sqrt() + b.round()).sum().backward()
    ax = tape.plot_gradients()
    assert len(line(ax, "zero").get_xdata()) == len(line(ax, "NaN or infinite").get_xdata()) == 1


def test_narrow_axes_name_fewer_depths():
    model = nn.Sequential(*[nn.Linear(2, 2) for _ in range(20)])
    with nt.GradientTape() as tape:
        model(torch.ones(2)).sum().backward()
    narrow, wide = (tape.plot_gradients(ax=pyplot.subplots(figsize=(width, 3))[1]) for width in (3, 12))
    assert len(narrow.get_xticks()) <= 7 and len(wide.get_xticks()) == 21


def test_a_tape_with_no_gradients_says_so():
    with nt.GradientTape() as tape:
        torch.ones(2) * 2
    assert any("No gradients yet" in text for text in words(tape.plot_gradients()))
    with pytest.raises(TypeError, match="ax must be one matplotlib Axes"):
        tape.plot_gradients(ax=pyplot.subplots(1, 2)[1])


def test_plotting_inside_the_block_records_nothing():
    x = torch.ones(3, requires_grad=True)
    with nt.GradientTape() as tape:
        x.sum().backward()
        tape[x].plot()
        tape.plot_gradients()
    assert [op.name for op in tape.ops] == ["sum"]


def test_the_users_title_replaces_ours_and_stays_clear_of_the_legend():
    x = torch.ones(3, requires_grad=True)
    with nt.GradientTape() as tape:
        x.exp().sum().backward()
    ax = tape.plot_gradients(ax=pyplot.figure(figsize=(3, 3)).add_subplot())
    title = ax.set_title("Mine")
    ax.figure.canvas.draw()
    assert [ax.get_title(loc) for loc in ("left", "center", "right")] == ["", "Mine", ""]
    assert not title.get_window_extent().overlaps(ax.get_legend().get_window_extent())


def test_an_image_is_drawn_as_itself_and_its_feature_maps_with_the_dead_one_crossed():
    images, conv = torch.rand(2, 3, 6, 6, requires_grad=True), nn.Conv2d(3, 4, 3)
    conv.bias.data[:] = torch.tensor([9, 9, 9, -9])
    with nt.GradientTape() as tape:
        maps = conv(images).relu()
        maps.square().sum().backward()
    left, right = tape["images"].plot().figure.axes
    assert np.allclose(left.images[0].get_array() / 255, images[0].detach().movedim(0, -1), atol=1 / 255)
    assert np.array_equal(right.images[1].get_array(), images.grad[0].abs().amax(0))
    ax = tape["maps"].plot()
    assert np.array_equal(ax.images[0].get_array()[:4, 5:], maps[0, 1].detach())
    assert line(ax, "dead").get_xydata().tolist() == [[6.5, 6.5]]
    assert any("batch = 0 · 1 dead" in text for text in words(ax))


def test_tokens_label_rows_colour_a_gradient_and_stand_on_both_sides_of_attention():
    ids, embed, tokens = torch.tensor([[2, 0, 1]]), nn.Embedding(3, 8), ["$x$", "a_b", "cat"]
    with nt.GradientTape() as tape:
        x = embed(ids)
        q = x.view(1, 3, 2, 4).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(q, q, q)
        mixed.square().sum().backward()
    tape.label("ids", tokenizer=tokens)
    sentence = ["cat", "$x$", "a_b"]
    left, right = tape["x"].plot().figure.axes
    assert [tick.get_text() for tick in left.get_yticklabels()] == sentence
    assert [text.get_text() for text in right.texts] == sentence
    norms = tape["x"].grad[0].norm(dim=1)
    alphas = [text.get_bbox_patch().get_facecolor()[3] for text in right.texts]
    assert alphas == pytest.approx((0.7 * norms / norms.max()).tolist())
    attention = tape.attention("mixed")
    assert [panel.get_title() for panel in attention.plot().figure.axes] == ["head 0", "head 1"]
    ax = attention.plot(head=1)
    assert words(ax) and np.allclose(ax.images[0].get_array(), (q @ q.mT / 2).softmax(-1)[0, 1].detach())
    for ticks in ax.get_xticklabels(), ax.get_yticklabels():
        assert [tick.get_text() for tick in ticks] == sentence
    with pytest.raises(ValueError, match="head must be"):
        attention.plot(head=2)
