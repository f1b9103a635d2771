import sys
import traceback

import pytest
import torch
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

WIDGET = "application/vnd.jupyter.widget-view+json"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.display_formatter.active_types = shell.display_formatter.format_types
    shell.run_cell(
        "%load_ext nbtensor\nimport torch\nw = torch.tensor(3.0, requires_grad=True)"
    ).raise_error()
    yield shell
    InteractiveShell.clear_instance()


def run(shell, cell):
    with capture_output(display=False) as printed:
        shown = []
        shell.display_pub.publish = lambda data, **_: shown.append(data)
        result = shell.run_cell(cell, store_history=True)
    return result, printed, shown


def test_the_cell_runs_as_any_cell_and_shows_one_viewer(shell):
    cell = "%%tape t\ny = w * w\nprint('y is', y.item())\nwhere = %pwd\ny.backward()\n'last'"
    result, printed, shown = run(shell, cell)
    assert result.result == "last" and "y is 9.0" in printed.stdout
    assert shell.user_ns["w"].grad == 6 == shell.user_ns["t"]["w"].grad
    assert [WIDGET in data for data in shown] == [True]
    assert "no backward" not in str(shell.user_ns["t"])


def test_a_semicolon_hides_the_last_expression_and_no_name_adds_no_variable(shell):
    before = set(shell.user_ns)
    result, _, shown = run(shell, "%%tape\nw * 2;")
    assert result.result is None and len(shown) == 1
    assert {name for name in shell.user_ns.keys() - before if not name.startswith("_")} == set()


def test_sources_and_tracebacks_have_the_lines_on_screen(shell):
    result, printed, shown = run(shell, "%%tape t\n\n\ny = w * 2\nz = torch.ones(2) @ torch.ones(3)\n")
    tape = shell.user_ns["t"]
    frames = traceback.extract_tb(result.error_in_exec.__traceback__)
    (frame,) = (frame for frame in frames if frame.filename == tape.ops[0].source.file)
    assert (frame.lineno, frame.line) == (5, "z = torch.ones(2) @ torch.ones(3)")
    assert (tape["y"].op.source.line, tape["y"].op.source.text) == (4, "y = w * 2")
    assert tape.ops[-1].name == "matmul" and tape.ops[-1].error and len(shown) == 1
    assert "nbtensor" not in printed.stdout


def test_a_cell_with_no_backward_is_differentiated_and_nothing_changes(shell):
    run(shell, "%%tape t\nh = w * w\nh.retain_grad()\nloss = h.exp().log() * 2\nbig = loss * torch.ones(2)")
    tape, names = shell.user_ns["t"], shell.user_ns
    torch.testing.assert_close(tape["w"].grad, torch.tensor(12.0))
    assert "differentiated loss" in str(tape) and tape["big"].grad is None
    assert names["w"].grad is None and names["h"].grad is None
    names["loss"].backward()
    torch.testing.assert_close(names["w"].grad, torch.tensor(12.0))


def test_a_scalar_with_no_variable_is_differentiated_too(shell):
    run(shell, "%%tape t\nprint((w * 5).item())")
    assert shell.user_ns["t"]["w"].grad == 5


def test_a_cell_with_no_scalar_says_how_to_get_gradients(shell):
    run(shell, "%%tape t\ny = w * torch.ones(3)")
    assert "y.sum()" in str(shell.user_ns["t"]) and shell.user_ns["t"]["w"].grad is None


def test_a_scalar_that_cannot_be_differentiated_does_not_fail_the_cell(shell):
    result, _, _ = run(shell, "%%tape t\ny = w.exp()\ny += 1\nloss = y * 2")
    assert result.success and "differentiating loss failed" in str(shell.user_ns["t"])


def test_a_tape_inside_the_cell_behaves_as_it_does_outside(shell):
    cell = (
        "%%tape\nimport nbtensor as nt\nwith nt.GradientTape() as t:\n    y = w * w\nt.gradient(y, w).numpy()"
    )
    assert run(shell, cell)[0].result == 6


def test_a_quiz_keeps_its_tape_and_prints_no_gradient(shell):
    _, _, (shown,) = run(shell, "%%tape --quiz t\ny = w**4")
    assert shell.user_ns["t"]["w"].grad == 108
    assert WIDGET in shown and "81" in shown["text/plain"] and "108" not in shown["text/plain"]


LOOP = "for _ in range(20):\n    y = w * torch.ones(2000)\n    y.sum().backward()"


@pytest.mark.parametrize("line", ["t --max-ops 1_0 --max-bytes 0", "--max-bytes=1e3 --quiz --max-ops=10 t"])
def test_the_line_sets_both_limits(shell, line):
    with pytest.warns(UserWarning, match="max_ops"):
        run(shell, f"%%tape {line}\n{LOOP}")[0].raise_error()
    assert len(shell.user_ns["t"].ops) == 10 and shell.user_ns["t"]["y"].data is None


def test_a_live_cell_keeps_its_newest_turns_and_is_differentiated_at_its_end(shell):
    run(shell, "%%tape --live s --max-ops 10\nfor turn in range(50):\n    y = (w * turn).neg()")
    with shell.user_ns["s"] as session:
        session.resume()
    assert len(session.tape.ops) <= 10 and "were dropped" in str(session.tape)
    assert session.tape["w"].grad == -49 and shell.user_ns["w"].grad is None


WRONG_LINES = ["--fast", "t -x", "two names", "3x", "class", "--live a b", "--live --lve", "--live --quiz"]
WRONG_LIMITS = [
    "--max-ops",
    "--max-ops 0",
    "--max-ops t",
    "--max-bytes=4GB",
    "--max-bytes -1",
    "--max-ops=nan",
]


@pytest.mark.parametrize("line", [*WRONG_LINES, *WRONG_LIMITS, "--max-ops 1 --max-ops 2"])
def test_a_wrong_line_gets_one_line_of_usage_and_nothing_runs(shell, line):
    result, printed, shown = run(shell, f"%%tape {line}\nran = True")
    assert isinstance(result.error_in_exec, UsageError) and not shown and "ran" not in shell.user_ns
    assert printed.stderr.count("\n") == 1 and "Usage: %%tape [--live | --quiz] [name]" in printed.stderr


def test_a_syntax_error_has_its_line(shell):
    assert run(shell, "%%tape\nx = 1\ny = = 2")[0].error_in_exec.lineno == 3


AWAITS = """
import asyncio

async def scaled(by):
    await asyncio.sleep(0)
    return w * by

a, b = await asyncio.gather(scaled(2), scaled(5))
(a * b).backward()
await asyncio.sleep(0, "last")
"""


@pytest.mark.parametrize("line", ["t", "--quiz t"])
def test_a_cell_can_await_and_the_ops_of_its_tasks_are_recorded(shell, line):
    result, _, shown = run(shell, f"%%tape {line}{AWAITS}")
    tape = shell.user_ns["t"]
    assert (result.result, len(shown)) == ("last", 1)
    assert [op.source.expression for op in tape.ops] == ["w * by", "w * by", "a * b"]
    assert tape["w"].grad == shell.user_ns["w"].grad == 60


def test_a_cell_that_raises_after_it_awaits_shows_its_tape_and_stops_recording(shell):
    result, _, shown = run(shell, "%%tape t\nimport asyncio\ny = w * w\nawait asyncio.sleep(0)\n1 / 0")
    assert isinstance(result.error_in_exec, ZeroDivisionError) and WIDGET in shown[0]
    run(shell, "w + 1")
    assert len(shell.user_ns["t"].ops) == 1


def test_a_cell_that_does_not_await_can_run_its_own_event_loop_and_raise_stop_iteration(shell):
    cell = (
        "%%tape\nimport asyncio\nasync def f():\n    await asyncio.sleep(0)\nasyncio.run(f())\nnext(iter([]))"
    )
    assert type(run(shell, cell)[0].error_in_exec) is StopIteration


def test_a_live_cell_can_await(shell):
    run(shell, f"%%tape --live s{AWAITS}")
    with shell.user_ns["s"] as session:
        assert [step.op.name for step in iter(session.step, None)] == ["mul"] * 6
    assert (session.result, shell.user_ns["w"].grad) == ("last", 60)


def test_a_live_cell_can_be_closed_inside_one_of_its_tasks(shell):
    run(shell, f"%%tape --live s{AWAITS}")
    with shell.user_ns["s"] as session:
        session.step()
    assert session.finished and len(session.tape.ops) == 1 and shell.user_ns["w"].grad is None


def test_help_shows_the_usage(shell):
    assert "%%tape [--live | --quiz] [name]" in shell.object_inspect_text("%%tape")


def test_a_live_cell_returns_at_once_and_runs_as_it_is_stepped(shell):
    result, _, shown = run(shell, "%%tape s --live\n\ny = w * w\nz = y.exp()\nz.backward()\n'last'")
    names = shell.user_ns
    with names["s"] as session:
        assert result.success and [WIDGET in data for data in shown] == [True] and session.tape.ops == []
        session.break_at(line=4)
        assert session.resume().op.name == "exp"
        assert (names["y"], "z" in names, names["w"].grad) == (9, False, None)
        assert (session.resume().phase, session.resume()) == ("backward", None)
        assert session.result == "last" and shown[-1]["text/plain"] == "'last'"


def test_a_live_cell_with_no_backward_steps_through_the_tapes_own(shell):
    run(shell, "%%tape --live s\n(w * w).exp();")
    with shell.user_ns["s"] as session:
        steps = [(step.phase, step.op.name) for step in iter(session.step, None)]
    assert steps == [("forward", "mul"), ("forward", "exp"), ("backward", "exp"), ("backward", "mul")]
    assert shell.user_ns["w"].grad is None
