import pytest
import torch

import nbtensor as nt
from nbtensor.explain import notation
from nbtensor.explain.explain import explain

AWKWARD = [
    *("w * x", "model.0.weight", "my_var", 'd["a$"]', "α", "θ_1", "größe", "权重", "вес", "ℓ", 'd["🙂"]'),
    *(
        "a % b & c",
        "x ^ ~y",
        "d['{x}']",
        "d['\\upstream{']",
        "d['}#']",
        "a<b|c",
        "x--1",
        "f(\n  x)",
        "f(…)",
        "x" * 99,
    ),
]


@pytest.mark.parametrize(
    ("name", "latex"),
    [
        ("x", "x"),
        ("my_var", r"\mathrm{my\_var}"),
        ("model.0.weight", r"\mathrm{model.0.weight}"),
        ("w * x", r"(\text{w * x})"),
        ("f(a + b)", r"\text{f(a + b)}"),
        ('d["a$"]', r'\text{d["a}\$\text{"]}'),
        ("α", r"\alpha "),
        ("größe", r"\text{größe}"),
    ],
)
def test_names_stay_text(name, latex):
    assert notation.symbol(name) == latex


@pytest.mark.parametrize(
    ("value", "words", "latex"),
    [
        (-0.37561, "-0.376", "-0.376"),
        (-0.0, "0", "0"),
        (999.7, "1000", "1000"),
        (12345.6, "12346", "12346"),
        (2.5e-7, "2.5e-7", r"2.5 \times 10^{-7}"),
        (1e10, "1e10", "10^{10}"),
        (1 - 2j, "1 - 2i", "1 - 2i"),
    ],
)
def test_numbers(value, words, latex):
    assert (notation.number_in_words(value), notation.number(value)) == (words, latex)


def explanations(name):
    x = torch.tensor([[0.5, 2.0]], requires_grad=True)
    with nt.GradientTape() as tape:
        h = x.T @ x.tanh()
        h[0].mul_(2)
        (h.lgamma() ** 2).sum().backward()
    for value in tape.values:
        value.name = name
    return [explain(op) for op in tape.ops]


def test_any_name_parses_in_strict_katex_and_needs_no_macros(katex_errors):
    everything = [explanation for name in AWKWARD for explanation in explanations(name) if explanation.terms]
    plain = [explanation.latex for explanation in everything]
    coloured = [term.formula.rule for explanation in everything for term in explanation.terms]
    assert katex_errors(plain + coloured) == []
    assert not any(r"\upstream" in latex or r"\local" in latex for latex in plain)


def test_a_name_is_not_taken_for_a_placeholder_or_for_markdown():
    explanation = explanations("d['{y}<b>$']")[1]
    assert "tanh at d['{y}<b>$']" in explanation.terms[0].text
    assert r"tanh at d&#91;'{y}&#60;b&#62;\\$'&#93;" in explanation._repr_markdown_()
