"""A shared file's name says nothing of the machine."""

import pytest

from nbtensor.common.file_names import short_name, shorten_paths


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "ada"
    for folder in "project", "code/models/vision":
        (home / folder).mkdir(parents=True)
    for folder in "code/models", "code/models/vision":
        (home / folder / "__init__.py").touch()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home / "project")
    return home


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("{}/project/src/train.py", "src/train.py"),
        ("{}/project/.venv/lib/site-packages/timm/layers.py", "timm/layers.py"),
        ("{}/code/models/vision/net.py", "models/vision/net.py"),
        ("{}/code/train.py", "train.py"),
        ("../../ada/code/train.py", "train.py"),
        ("{}/project/ipykernel_81/123.py", "123.py"),
        (r"C:\Users\ada\train.py", "train.py"),
        (r"C:\Users\ada\Lib\site-packages\timm\layers.py", "timm/layers.py"),
        ("<eval_with_key>.0 from {}/code/train.py:3", "<eval_with_key>.0 from train.py:3"),
    ],
)
def test_a_name_starts_at_the_working_folder_or_the_package(home, file, name):
    assert short_name(file.format(home)) == name


def test_a_working_folder_above_the_home_folder_is_not_used(home, monkeypatch):
    for folder in home.parent, home.anchor:
        monkeypatch.chdir(folder)
        assert short_name(str(home / "project" / "train.py")) == "train.py"


def test_paths_in_a_sentence_are_shortened_and_arithmetic_is_not(home):
    text = f"No file '{home}/my data/x.csv' (see {home}/code/train.py:3). `a /b/c` is x / y, or (x)/y/z."
    assert shorten_paths(text) == "No file 'x.csv' (see train.py:3). `a /b/c` is x / y, or (x)/y/z."
