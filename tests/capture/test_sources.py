"""Each op points at the user's expression."""

import heapq
import inspect
import linecache
from collections import ChainMap
from contextlib import ExitStack

import pytest
import torch
from torch import nn

import nbtensor as nt


def excerpt(source):
    """What the lines and columns of a source cut out of its file."""
    lines = linecache.getlines(source.file)[source.line - 1 : source.end_line]
    lines[-1] = lines[-1][: source.end_column]
    return "".join(lines)[source.column :]


def test_a_source_has_its_file_line_text_and_columns():
    x = torch.ones(2)
    with nt.GradientTape() as tape:
        line = inspect.currentframe().f_lineno + 1
        torch.tanh(2 * x + 1)
    sources = [op.source for op in tape.ops]
    assert {(s.file, s.line, s.text) for s in sources} == {(__file__, line, "torch.tanh(2 * x + 1)")}
    assert [s.expression for s in sources] == ["2 * x", "2 * x + 1", "torch.tanh(2 * x + 1)"]
    assert list(map(excerpt, sources)) == [s.expression for s in sources]


@pytest.mark.parametrize(
    ("statement", "excerpts"),
    [
        ("'ü🙂'; ß = x + 1; ß * 2", ["x + 1", "ß * 2"]),
        ("x[0] += 1", ["x[0]", "x[0] += 1", "x[0]"]),
        ("(x\n  .exp()\n  .sum())", ["x\n  .exp()", "x\n  .exp()\n  .sum()"]),
        ("torch.add(\n  x,\n  -x,\n)", ["-x", "torch.add(\n  x,\n  -x,\n)"]),
        ("[row * 2 for row in x]", ["x", "row * 2"]),
        ("for row in x: pass", ["x"]),
        ("(lambda: x.real + 1)()", ["x.real + 1"]),
        ("0 < x < 2", ["0 < x < 2", "0 < x < 2"]),
    ],
)
def test_columns_cut_out_the_expression(statement, excerpts, run_file):
    program = f"x = torch.ones(1)\nwith nt.GradientTape() as tape:\n {statement}\n"
    assert [excerpt(op.source) for op in run_file(program.encode())["tape"].ops] == excerpts


def test_an_op_inside_torch_points_at_the_users_call():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.ones(2)
    with nt.GradientTape() as tape:
        model(x)
    assert [op.source.expression for op in tape.ops] == ["model(x)"] * 2


def test_an_op_in_a_function_points_there_and_knows_its_callers():
    def inner(v):
        return v * 2

    def outer(v):
        return inner(v)

    with nt.GradientTape() as tape:
        outer(torch.ones(1))
    op = tape.ops[-1]
    assert (op.source.expression, op.source.function) == ("v * 2", "inner")
    assert [caller.expression for caller in op.callers] == ["inner(v)", "outer(torch.ones(1))"]


def test_code_without_source_still_has_a_file_and_a_line():
    code = compile("\n\nx * 2", "<nowhere>", "exec")
    with nt.GradientTape() as tape:
        exec(code, {"x": torch.ones(1)})
    source = tape.ops[-1].source
    assert (source.file, source.line, source.text, source.expression) == ("<nowhere>", 3, "", "")


def test_a_file_that_is_run_again_after_an_edit_shows_its_new_text(run_file):
    program = "with nt.GradientTape() as tape:\n    {} = torch.ones(1)\n"
    first = run_file(program.format("old"))["tape"]
    assert first.ops[0].source.text == "old = torch.ones(1)"
    second = run_file(program.format("newer"))["tape"]
    assert second.ops[0].source.text == "newer = torch.ones(1)"
    assert first.values[0].name == "old"


def test_a_tape_that_is_first_read_after_an_edit_shows_the_code_that_ran(run_file):
    program = "with nt.GradientTape() as tape:\n    {} = torch.ones(1) {} 2\n"
    first = run_file(program.format("old", "*"))["tape"]
    run_file(program.format("new", "+") + "\n")
    assert (first.ops[1].source.text, first.values[1].name) == ("old = torch.ones(1) * 2", "old")


def test_an_edit_after_the_block_does_not_reach_a_function_that_made_no_op(run_file):
    helpers = run_file("def report(t):\n    return t.item()\n")
    with nt.GradientTape() as tape:
        helpers["report"](torch.ones(1))
    run_file("# edited\n# since\n")
    assert [event.source.text for event in tape._read().events] == ["return t.item()"]


@pytest.mark.parametrize("text", ["", "def broken(:", "pass\n"])
def test_a_file_that_has_changed_since_it_was_loaded_does_no_harm(text, run_file, audit):
    variables = run_file("def double(x):\n    return x * 2\n")
    with open(variables["__file__"], "w") as file:
        file.write(text)
    with nt.GradientTape() as tape:
        variables["double"](torch.ones(1))
    assert tape.ops[-1].source.line == 2
    audit(tape)


def test_a_block_that_is_opened_by_another_context_manager_has_its_sources():
    x = torch.ones(1)
    with ExitStack() as stack:
        tape = stack.enter_context(nt.GradientTape())
        y = x * 2
    assert (tape[y].name, tape[x].name, tape[y].op.source.expression) == ("y", "x", "x * 2")


def test_the_standard_library_is_not_the_users_code():
    one, two = torch.tensor(1.0), torch.tensor(2.0)
    with nt.GradientTape() as tape:
        heapq.nlargest(1, [one, two], key=torch.neg)
        assert two not in ChainMap({"one": one}).values()
    assert {"neg", "eq"} <= {op.name for op in tape.ops}
    assert {op.source.file for op in tape.ops} == {__file__}


def test_a_batch_from_a_loaders_worker_goes_by_the_users_name():
    loader = torch.utils.data.DataLoader(torch.ones(4, 3), batch_size=4, num_workers=1)
    with nt.GradientTape() as tape:
        for batch in loader:
            doubled = batch * 2
    assert tape[doubled].op.inputs[0].name == "batch"
    assert {op.source.file for op in tape.ops} == {__file__}
