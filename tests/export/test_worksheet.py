"""A worksheet gives what a student needs, asks for the gradients, and has them only in its key."""

import io
import os
import re
from xml.etree import ElementTree

import pytest
import torch
import torch.nn.functional as F
from pypdf import PdfReader
from torch import nn

import nbtensor as nt

SVG = "{http://www.w3.org/2000/svg}"


def written(tape, format="html"):
    tape.worksheet(file := io.BytesIO(), format=format)
    return file.getvalue()


def pictures(tape):
    return [ElementTree.fromstring(one) for one in re.findall("<svg.*?</svg>", written(tape).decode())]


def halves(tape, format="html"):
    """All the text of the exercise, and all that of the key."""
    if format == "pdf":
        pages = [page.extract_text() for page in PdfReader(io.BytesIO(written(tape, format))).pages]
    else:
        pages = [" ".join(picture.itertext()) for picture in pictures(tape)]
    count = sum("Exercise, page" in page for page in pages)
    assert count and all("Answer key, page" in page for page in pages[count:])
    return [" ".join(" ".join(part).replace("−", "-").split()) for part in (pages[:count], pages[count:])]


def numbers(text):
    return set(re.findall(r"-?\d+\.?\d*", text))


def rounded(tensors, digits):
    return {f"{number:.{digits}g}" for tensor in tensors for number in tensor.flatten().tolist()}


def weights():
    return torch.tensor([[0.53, -0.31], [0.27, 0.83]], requires_grad=True)


def rnn(w):
    h, states = torch.tensor([0.7, -1.3]), []
    for _ in range(3):
        h = torch.tanh(w @ h)
        states.append(h)
    return h.logsumexp(0), states


def softmax(w):
    logits = w * 1.7
    return F.cross_entropy(logits, torch.tensor([1, 0])), [logits]


def batch_norm(w):
    x = torch.cat([w, w.exp()])
    y = F.batch_norm(x, None, None, training=True)
    return y.sin().sum(), [x, y]


def record(program):
    w = weights()
    with nt.GradientTape() as tape:
        loss, _ = program(w)
        loss.backward()
    return tape


@pytest.mark.parametrize(
    ("program", "format"), [(rnn, "pdf"), (rnn, "html"), (softmax, "html"), (batch_norm, "html")]
)
def test_the_exercise_has_the_values_and_only_the_key_has_the_gradients(program, format):
    loss, values = program(w := weights())
    gradients = torch.autograd.grad(loss, [w, *values])
    exercise, key = map(numbers, halves(record(program), format))
    assert rounded([w, *values], 4) <= exercise
    assert rounded(gradients, 3) <= key
    assert not (rounded(gradients, 3) | rounded(gradients, 4)) & exercise


def test_questions_follow_the_pass_and_name_each_turn():
    exercise, _ = halves(record(rnn))
    asked = re.findall(r"back to (h.|w) ", exercise)
    assert asked == ["h₃", "h₂", "h₁", "w"] and "h = torch.tanh(w @ h)" in exercise


def test_inputs_are_as_typed_and_a_default_eps_is_stated():
    x = torch.tensor([100.125, 100.75, 99.5], requires_grad=True)
    with nt.GradientTape() as tape:
        F.layer_norm(x, [3])[0].backward()
    exercise, _ = halves(tape)
    assert "100.125 100.75 99.5" in exercise and "eps=1e-05" in exercise


@pytest.mark.parametrize("uses_optimizer", [False, True])
def test_comments_updates_and_later_passes_give_nothing_away(uses_optimizer):
    w = torch.tensor(1.3, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=1)
    with nt.GradientTape() as tape:
        for _ in range(3):
            optimizer.zero_grad()
            loss = w**3  # so the gradient is 5.07
            loss.backward()
            if uses_optimizer:
                optimizer.step()
            else:
                with torch.no_grad():
                    w -= w.grad
    exercise, key = halves(tape.include_source())
    assert "loss = w**3" in exercise and "5.07" in key
    assert not {"5.07", "-3.77"} & numbers(exercise)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return -1.25 * grad


def hooked(x):
    x.register_hook(lambda grad: -1.25 * grad)
    return x.clone()


@pytest.mark.parametrize(
    ("function", "reason"), [(Reversed.apply, "has a backward of its own"), (hooked, "a hook")]
)
def test_a_gradient_that_the_page_does_not_determine_is_given(function, reason):
    w = torch.tensor(2.0, requires_grad=True)
    with nt.GradientTape() as tape:
        h = w * 3
        function(h).backward()
    exercise, key = halves(tape)
    assert reason in exercise and "-1.25" in numbers(exercise) and "back to h" not in exercise
    assert "back to w" in exercise and "-3.75" in numbers(key) - numbers(exercise)


@pytest.mark.parametrize(
    ("function", "is_given"),
    [
        (F.dropout, False),
        (lambda x: F.dropout(x.relu()), True),
        (lambda x: nn.RNN(2, 1)(x)[0], False),
        (lambda x: F.scaled_dot_product_attention(x, x, x), False),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), True),
    ],
)
def test_a_random_ops_gradient_is_asked_for_unless_its_draw_is_hidden(function, is_given):
    exercise, _ = halves(record(lambda w: (function(w).sum(), [])))
    assert ("Given, since" in exercise) == is_given


def test_a_seed_is_given_and_writes_in_place_are_told_apart():
    w = weights()
    with nt.GradientTape() as tape:
        h = w * 2
        h += w[:0].sum()
        h.backward(torch.tensor([[11.0, 12.0], [13.0, 14.0]]))
    exercise, _ = halves(tape)
    assert "11 12 13 14" in exercise and "From h (write 1) back to h " in exercise


def test_all_is_within_the_page_on_a4_and_on_letter():
    w = torch.linspace(-1, 1, 96).reshape(2, 2, 24).requires_grad_()
    with nt.GradientTape() as tape:
        w.sin().sum().backward()
    for picture in pictures(tape):
        for box in list(picture.iter(f"{SVG}rect"))[1:]:
            x, y, width, height = (float(box.get(name)) for name in ("x", "y", "width", "height"))
            assert 36 < x <= x + width < 595 - 36 and 36 < y <= y + height < 792 - 36
    assert rounded([w.detach().cos()], 3) <= numbers(halves(tape)[1])


@pytest.mark.parametrize("format", ["html", "pdf"])
def test_names_and_code_stay_text(format):
    tape = record(lambda w: (w.sum() * len("</svg><script>$x$"), []))
    tape.values[0].name = name = r"<img/src=x>{{7*7}}\frac$y$"
    exercise, key = halves(tape, format)
    assert name in exercise and name in key and "</svg><script>$x$" in exercise
    assert not re.search(b"<img|<script", written(tape))


def test_a_loaded_tape_gives_the_same_worksheet_under_a_suffix_in_any_case(tmp_path):
    tape = record(softmax)
    tape.save(tmp_path / "run.nbtape")
    loaded = nt.load(tmp_path / "run.nbtape")
    assert loaded.worksheet(tmp_path / "a.Html") == str(tmp_path / "a.Html")
    assert (tmp_path / "a.Html").read_bytes() == written(tape)
    assert len(PdfReader(loaded.worksheet(tmp_path / "a.PDF")).pages) == len(pictures(tape))


def chain(x, length):
    for _ in range(length):
        x = x.sin()
    return x.sum()


def fails(w):
    with pytest.raises(RuntimeError, match="inplace"):
        w.exp().add_(1).sum().backward()


@pytest.mark.parametrize(
    ("name", "program", "cause"),
    [
        ("a.svg", lambda w: w.sum().backward(), r"a\.svg.*\.pdf or \.html"),
        ("a.pdf", lambda w: w.sum(), "no backward pass"),
        ("a.pdf", fails, "did not finish"),
        ("a.pdf", lambda w: chain(w, 60).backward(), "too large.*61 ops"),
        ("a.pdf", lambda w: w.repeat(6, 6).sum().backward(), "too large.*12 × 12"),
        ("a.pdf", lambda w: chain(w.repeat(5, 5), 10).backward(), "too large.*1,104 numbers"),
        ("a.pdf", lambda w: Reversed.apply(w).backward(w), "no gradient that could be worked out"),
    ],
)
def test_what_makes_no_worksheet_is_named_and_nothing_is_written(tmp_path, name, program, cause):
    w = weights()
    with nt.GradientTape() as tape:
        program(w)
    with pytest.raises(ValueError, match=cause):
        tape.worksheet(tmp_path / name)
    assert os.listdir(tmp_path) == []


def test_a_traced_tape_makes_no_worksheet(tmp_path):
    with pytest.raises(ValueError, match="needs every number"):
        nt.trace(lambda w: w.exp().sum().backward(), weights()).worksheet(tmp_path / "a.pdf")
