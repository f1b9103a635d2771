"""The rules between packages that import-linter cannot check. Its own are in pyproject.toml."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

import nbtensor

ROOT = Path(nbtensor.__file__).parent
#: Where torch's private modules, such as `torch._C`, may be used.
NEAR_TORCH = (
    "common/torch_state.py",
    "copies/",
    "capture/",
    "autodiff/",
    "sandbox/",
    "stepping/",
    "monitoring/",
    "step_log/",
)
#: Attributes of tensors, modules and named tuples, which some class of ours happens to have too.
OF_LIBRARIES = {"_values", "_modules", "_replace"}


@pytest.fixture(scope="module")
def package():
    return {
        path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8") for path in ROOT.rglob("*.py")
    }


def is_private(name):
    return name.startswith("_") and not name.endswith("_")


def names_in(source):
    """Each private name that the source defines, and each that it reads from another object or module."""
    defined, used = set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(value=ast.Name(id="self" | "cls")):
                pass
            case ast.Attribute(attr=name):
                used.add(name)
            case ast.ImportFrom(module=str(module)) if module.startswith("nbtensor"):
                used.update(alias.name for alias in node.names)
            case ast.Call(func=ast.Name(id="getattr" | "setattr"), args=[_, ast.Constant(value=name), *_]):
                used.add(name)
    return set(filter(is_private, defined)), set(filter(is_private, used))


def foreign_private_names(files):
    """Uses of a private name that only other packages define. One that none defines is a library's."""
    found = {file: names_in(source) for file, source in files.items()}
    owners = defaultdict(set)
    for file, (defined, _) in found.items():
        for name in defined:
            owners[name].add(file.partition("/")[0])
    return sorted(
        (file, name)
        for file, (_, used) in found.items()
        for name in used - OF_LIBRARIES
        if owners[name] and file.partition("/")[0] not in owners[name]
    )


def uses_private_torch(source):
    def paths(node):
        if isinstance(node, ast.ImportFrom):
            return [f"{node.module}.{alias.name}" for alias in node.names]
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        return [ast.unparse(node)] if isinstance(node, ast.Attribute) else []

    return any(
        re.match("torch[.]_[^_]", path) for node in ast.walk(ast.parse(source)) for path in paths(node)
    )


def test_no_package_uses_anothers_private_names(package):
    assert foreign_private_names(package) == []


@pytest.mark.parametrize(
    "use",
    [
        "tape._recorder",
        "tape._recorder = 1",
        "getattr(tape, '_recorder')",
        "from nbtensor.a import _recorder",
    ],
)
def test_a_use_of_another_packages_private_name_is_found(use):
    owner = "class Tape:\n    def __init__(self):\n        self._recorder = None"
    files = {"a/tape.py": owner, "a/friend.py": use, "b/stranger.py": use, "b/library.py": "tensor._base"}
    assert foreign_private_names(files) == [("b/stranger.py", "_recorder")]


def test_torchs_private_modules_are_used_only_near_torch(package):
    users = [file for file, source in package.items() if uses_private_torch(source)]
    assert "common/torch_state.py" in users
    assert [file for file in users if not file.startswith(NEAR_TORCH)] == []


def test_the_top_level_holds_only_the_entry_points(package):
    assert sorted(file for file in package if "/" not in file) == ["__init__.py", "__main__.py", "cli.py"]
