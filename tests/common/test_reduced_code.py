"""What is left of a file once it is cut down to some statements."""

import ast
import inspect
import re
import textwrap

import pytest
import torch

from nbtensor.common.reduced_code import ReducedCode, without_strings
from nbtensor.view.folds.statements import statements


def places(lines, word):
    return [(at, found.start()) for at, line in enumerate(lines, 1) for found in re.finditer(word, line)]


CASES = {
    "a comment": ("y = op(x)  # key", "y = op(x)"),
    "a hash in a string": ("y = op('#1')  # key", "y = op('#1')"),
    "a comment inside a statement": ("y = op(\n  # key\n  x,  # key\n)", "y = op(\n\n  x,\n)"),
    "other statements": ("a = 'key'\nb = 2\ny = op(x)\nc = 3", "...\n\ny = op(x)\n..."),
    "one line": ("a = 1\né = 'key'; y = op(x); b = 'key'", "...\n...; y = op(x); ..."),
    "lines that meet": ("a = '''key\nkey'''; y = op(x)", "(...\n); y = op(x)"),
    "a default": ("def f(x, k='key', n=2): return op(x)", "def f(x, k=..., n=2): return op(x)"),
    "a decorator and a docstring": (
        "@cached(f'{a}key')\ndef f(x):\n    'key'\n    return op(x)\n@key\ndef g(): pass",
        "@cached(...)\ndef f(x):\n    ...\n    return op(x)\n...",
    ),
    "a class": (
        "class A(B, k=b'key'):\n    key = 1\n    def f(self):\n        op()",
        "class A(B, k=...):\n    ...\n    def f(self):\n        op()",
    ),
    "branches": (
        "if a == 'key':\n    key()\nelif a == 'b':\n    op()\nelif key:\n    key()",
        "if a == ...:\n    ...\nelif a == 'b':\n    op()\n...",
    ),
    "a header that made the op": ("for row in op(x):\n    key()", "for row in op(x):\n    ..."),
    "handlers": ("try:\n    op()\nexcept E('key'):\n    key()", "try:\n    op()\nexcept E(...):\n    ..."),
    "cases": (
        "match a:\n    case 'key':\n        key()\n    case 'b':\n        op()",
        "match a:\n    case _:\n        ...\n    case 'b':\n        op()",
    ),
    "a lambda": ("c = dict(k='key', f=lambda x: op(x, 'ij'))", "c = dict(k=..., f=lambda x: op(x, 'ij'))"),
    "a magic": ("%env A=key\ny = op(x)", "...\ny = op(x)"),
}


@pytest.mark.parametrize(("text", "expected"), CASES.values(), ids=CASES)
def test_only_the_wanted_statement_and_its_headers_stay(text, expected):
    lines = text.split("\n")
    ((line, column),) = wanted = places(lines, r"op\(")
    code = ReducedCode(lines, wanted)
    assert "\n".join(code.lines) == expected
    assert code.lines[line - 1][code.column(line, column) :].startswith("op(")
    ast.parse(expected)


def test_a_block_stays_whole_and_the_statement_around_it_does_not():
    text = """\
        with lock:
            key = 1
            with tape():  # why
                n = 2  # two
            key = 2"""
    lines = textwrap.dedent(text).split("\n")
    code = ReducedCode(lines, [], blocks=places(lines, "tape"))
    assert code.lines == ["with lock:", "    ...", *lines[2:4], "    ..."]


def test_a_text_that_does_not_parse_keeps_only_plain_wanted_lines():
    lines = ["key = (", "y = op(x)  # key", "key; op(x)"]
    assert ReducedCode(lines, places(lines, "op")).lines == ["...", "y = op(x)  ", "..."]


@pytest.mark.parametrize("module", [torch.nn.modules.transformer, torch.optim.lr_scheduler])
def test_real_code_keeps_its_loops_and_branches(module):
    text = inspect.getsource(module)
    calls = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)][::7]
    code = ReducedCode(text.split("\n"), [(call.lineno, call.col_offset) for call in calls])
    before, after = statements(text), statements("\n".join(code.lines))
    assert [after[call.lineno] for call in calls] == [before[call.lineno] for call in calls]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [("loss.item( )", "loss.item( )"), ("print(f'{a}', b'k', x)", "print(..., ..., x)"), ("if x:\n  y", "")],
)
def test_an_expression_loses_its_strings(expression, expected):
    assert without_strings(expression) == expected
