"""`%%tape`: runs a cell under a tape, and shows the viewer."""

import ast
import keyword
import linecache
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand, output_can_be_silenced
from IPython.display import display

from nbtensor.api.auto_backward import AutoBackward
from nbtensor.api.session import Session
from nbtensor.api.tape import Tape
from nbtensor.jupyter import kernel
from nbtensor.jupyter.findings import show_findings
from nbtensor.stepping.program import LiveProgram
from nbtensor.stepping.worker import Worker


@magics_class
class TapeMagics(Magics):
    @no_var_expand
    @output_can_be_silenced
    @cell_magic
    def tape(self, line: str, cell: str) -> Any:
        """Record this cell's torch code, and step through it forward and backward.

        Usage::

            %%tape [--live | --quiz] [name]
            y = torch.tanh(w * x + b)
            loss = (y - 1) ** 2
            loss.backward()

        The cell runs as any cell does, and the viewer appears below it. With a `name`, the tape is
        kept in that variable: try `name["y"].grad`, `name.ops` or `print(name)`.

        If the cell calls no backward, the tape differentiates the last scalar that requires grad.
        That leaves every `.grad` alone and keeps the graph, so a later `backward()` still works.
        Gradients reach only tensors made with `requires_grad=True`, and modules' parameters.

        With `--live`, the cell returns at once and runs only as you step. You can set breakpoints, edit
        values and gradients, and run other cells during a pause. A `name` then holds the session: try
        `name.step()`, `name.break_at("relu", phase="backward")`, `name.resume()` or `name.tape`.

        With `--quiz`, each gradient is hidden until you have predicted it.

        Click the viewer, then use the arrow keys to step, and Home and End to jump.
        """
        __tracebackhide__ = True
        run, name = _parse(line)
        assert self.shell is not None
        return run(_Cell(self.shell, name, *_compile(self.shell, line, cell)))


@dataclass(frozen=True)
class _Cell:
    shell: InteractiveShell
    name: str
    statements: CodeType
    last: CodeType | None

    def run(self) -> Any:
        __tracebackhide__ = True
        exec(self.statements, self.shell.user_global_ns, self.shell.user_ns)
        return self.last and eval(self.last, self.shell.user_global_ns, self.shell.user_ns)

    def show(self, shown: Tape | Session, quiz: bool = False) -> None:
        if self.name:
            self.shell.user_ns[self.name] = shown
        display(shown.show(quiz=True) if quiz and isinstance(shown, Tape) else shown)


def _record(cell: _Cell, quiz: bool = False) -> Any:
    __tracebackhide__ = True
    block = AutoBackward(cell.shell.user_ns, "cell")
    tape = block.tape
    try:
        with block:
            result = cell.run()
    except BaseException as error:
        cell.show(tape, quiz)
        if isinstance(error, Exception) and not quiz:
            show_findings(tape)
        raise
    cell.show(tape, quiz)
    return result


def _start_session(cell: _Cell) -> None:
    file = cell.statements.co_filename
    lines = linecache.getlines(file)
    block = AutoBackward(cell.shell.user_ns, "cell")
    program = LiveProgram(block.recorder, block, cell.run, (file, range(1, len(lines) + 1)))
    session = Session(program)
    is_silent = DisplayHook.semicolon_at_end_of_expression("".join(lines))
    kernel.at_end(program, partial(_show_outcome, session.tape, is_silent))
    if not cell.name:
        kernel.keep(program, "".join(lines))
    cell.show(session)


def _show_outcome(tape: Tape, is_silent: bool, worker: Worker) -> None:
    if worker.ending == "raised":
        show_findings(tape)
    elif worker.result is not None and not is_silent:
        display(worker.result)


#: What each option does with the cell.
_OPTIONS: dict[str, Callable[[_Cell], Any]] = {
    "--live": _start_session,
    "--quiz": partial(_record, quiz=True),
}
_USAGE = f"Usage: %%tape [{' | '.join(_OPTIONS)}] [name]"


def _parse(line: str) -> tuple[Callable[[_Cell], Any], str]:
    words = line.partition("#")[0].split()
    options = list(dict.fromkeys(word for word in words if word.startswith("-")))
    name = " ".join(word for word in words if word not in options)
    if unknown := [option for option in options if option not in _OPTIONS]:
        raise UsageError(f"%%tape has no option {unknown[0]}. {_USAGE}")
    if len(options) > 1:
        raise UsageError(f"%%tape takes one option, not {' and '.join(options)}. {_USAGE}")
    if name and (not name.isidentifier() or keyword.iskeyword(name)):
        raise UsageError(f"%%tape takes one variable name, not {name!r}. {_USAGE}")
    return _OPTIONS[options[0]] if options else _record, name


def _compile(shell: InteractiveShell, line: str, cell: str) -> tuple[CodeType, CodeType | None]:
    """The cell's statements, and its last expression if it ends in one."""
    __tracebackhide__ = True
    # IPython drops leading blank lines. They and the magic's own line count in the numbers on screen.
    blank_lines = cell[: len(cell) - len(cell.lstrip())].count("\n")
    source = f"# %%tape {line}".rstrip() + "\n" * (1 + blank_lines) + shell.transform_cell(cell)
    file = shell.compile.cache(source, shell.displayhook.prompt_count)
    tree = shell.transform_ast(shell.compile.ast_parse(source, file))
    if shell.should_run_async(source, transformed_cell=source):
        raise UsageError("%%tape cannot await. Use `with nbtensor.GradientTape() as tape:` in a plain cell.")
    compile_tree: Callable[..., CodeType] = shell.compile
    last = None
    if tree.body and isinstance(tree.body[-1], ast.Expr):
        last = compile_tree(ast.Expression(tree.body.pop().value), file, "eval")
    return compile_tree(tree, file, "exec"), last
