import math

import pytest
import torch

from nbtensor.common import words


@pytest.mark.parametrize(
    ("most", "tail", "short"), [(8, 0, "abcdefgh"), (7, 0, "abcdef…"), (6, 2, "abc…gh"), (4, 3, "…fgh")]
)
def test_long_text_is_cut_to_the_limit(most, tail, short):
    assert words.shorten("abcdefgh", most, tail=tail) == short


def test_only_one_of_a_thing_is_singular():
    assert [words.counted(count, "op") for count in (0, 1, 2000)] == ["0 ops", "1 op", "2,000 ops"]
    assert [words.counted(count, "pass", "passes") for count in (1, 2)] == ["1 pass", "2 passes"]


def test_a_long_list_says_how_many_are_left_out():
    assert [words.first_few(names) for names in ("abc", "abcde")] == ["a, b, c", "a, b, c and 2 more"]


def test_only_the_first_letter_is_capitalised():
    assert [words.capitalised(text) for text in ("a NaN", "")] == ["A NaN", ""]


def test_shapes_and_dtypes():
    assert [words.shape_text(shape) for shape in ((), (3,), (2, 0))] == ["scalar", "3", "2 × 0"]
    assert words.shape_text(torch.Size([2, 3]), "×") == "2×3"
    assert words.dtype_text(torch.bfloat16) == "bfloat16"


@pytest.mark.parametrize(
    ("number", "in_table", "in_sentence"),
    [
        (-0.37561, "-0.3756", "-0.376"),
        (-0.0, "0", "0"),
        (999.7, "999.7", "1000"),
        (12345.6, "1.235e+04", "12346"),
        (123_456_789, "123456789", "123456789"),
        (2.5e-7, "2.5e-07", "2.5e-7"),
        (1e100, "1e+100", "1e100"),
        (-math.inf, "-inf", "-∞"),
        (math.nan, "NaN", "NaN"),
        (1 - 2j, "1-2j", "1 - 2i"),
    ],
)
def test_numbers(number, in_table, in_sentence):
    assert (words.number_text(number), words.number_in_words(number)) == (in_table, in_sentence)
