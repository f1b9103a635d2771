"""`%%tape`: runs a cell under a tape, and shows the viewer."""

import ast
import asyncio
import inspect
import io
import keyword
import linecache
import tokenize
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand
from IPython.display import display

from nbtensor.api.arguments import limit
from nbtensor.api.auto_backward import AutoBackward
from nbtensor.api.session import Session
from nbtensor.api.tape import Tape
from nbtensor.capture import MAX_BYTES, MAX_OPS, Recorder
from nbtensor.jupyter import kernel
from nbtensor.jupyter.findings import show_findings
from nbtensor.stepping.program import LiveProgram
from nbtensor.stepping.span import NO_LIMIT
from nbtensor.stepping.worker import Worker

#: How a `%%tape` cell starts once IPython has turned it into Python.
_CALL = "get_ipython().run_cell_magic('tape', "


@magics_class
class TapeMagics(Magics):
    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        if _add_await not in shell.input_transformers_post:
            shell.input_transformers_post.append(_add_await)

    @no_var_expand
    @cell_magic
    def tape(self, line: str, cell: str) -> Any:
        """Record this cell's torch code, and step through it forward and backward.

        Usage::

            %%tape [--live | --quiz] [name] [--max-ops N] [--max-bytes N]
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

        `--max-ops 1_000_000` and `--max-bytes 4e9` set how many ops the tape records, and how many bytes
        of numbers it keeps. Past either, a live session drops its oldest turns and goes on.

        Click the viewer, then use the arrow keys to step, and Home and End to jump.
        """
        __tracebackhide__ = True
        run, name, max_ops, max_bytes = _parse(line)
        assert self.shell is not None
        return run(_Cell(self.shell, name, max_ops, max_bytes, *_compile(self.shell, line, cell)))


@dataclass(frozen=True)
class _Cell:
    shell: InteractiveShell
    name: str
    max_ops: int
    max_bytes: int
    statements: CodeType
    last: CodeType | None
    is_silent: bool

    @property
    def awaits(self) -> bool:
        return any(code and code.co_flags & inspect.CO_COROUTINE for code in (self.statements, self.last))

    def run(self) -> Any:
        __tracebackhide__ = True
        exec(self.statements, self.shell.user_global_ns, self.shell.user_ns)
        return self.last and eval(self.last, self.shell.user_global_ns, self.shell.user_ns)

    async def run_async(self) -> Any:
        __tracebackhide__ = True
        for code in (self.statements, self.last):
            result: Any = code and eval(code, self.shell.user_global_ns, self.shell.user_ns)
            if code and code.co_flags & inspect.CO_COROUTINE:
                result = await result
        return result

    def show(self, shown: Tape | Session, quiz: bool = False) -> None:
        if self.name:
            self.shell.user_ns[self.name] = shown
        display(shown.show(quiz=True) if quiz and isinstance(shown, Tape) else shown)


def _record(cell: _Cell, quiz: bool = False) -> Any:
    """For a cell that awaits, this returns a coroutine. `_add_await` has IPython await it."""
    __tracebackhide__ = True
    if cell.awaits:
        return _record_async(cell, quiz)
    with _showing_afterwards(cell, quiz) as block, block:
        result = cell.run()
    return None if cell.is_silent else result


async def _record_async(cell: _Cell, quiz: bool) -> Any:
    __tracebackhide__ = True
    with _showing_afterwards(cell, quiz) as block, block:
        result = await cell.run_async()
    return None if cell.is_silent else result


@contextmanager
def _showing_afterwards(cell: _Cell, quiz: bool) -> Iterator[AutoBackward]:
    __tracebackhide__ = True
    block = AutoBackward(cell.shell.user_ns, "cell", max_ops=cell.max_ops, max_bytes=cell.max_bytes)
    tape = block.tape
    try:
        yield block
    except BaseException as error:
        cell.show(tape, quiz)
        if isinstance(error, Exception) and not quiz:
            show_findings(tape)
        raise
    cell.show(tape, quiz)


def _start_session(cell: _Cell) -> None:
    file = cell.statements.co_filename
    lines = linecache.getlines(file)
    # The program's thread has an event loop of its own, since a pause would block the kernel's.
    run = (lambda: asyncio.run(cell.run_async())) if cell.awaits else cell.run
    program = LiveProgram(partial(_new_block, cell), cell.max_ops, run, (file, range(1, len(lines) + 1)))
    session = Session(program)
    kernel.at_end(program, partial(_show_outcome, session.tape, cell.is_silent))
    if not cell.name:
        kernel.keep(program, "".join(lines))
    cell.show(session)


def _new_block(cell: _Cell) -> tuple[Recorder, AutoBackward]:
    block = AutoBackward(cell.shell.user_ns, "cell", max_ops=NO_LIMIT, max_bytes=cell.max_bytes)
    return block.recorder, block


def _show_outcome(tape: Tape, is_silent: bool, worker: Worker) -> None:
    if worker.ending == "raised":
        show_findings(tape)
    elif worker.result is not None and not is_silent:
        display(worker.result)


#: What each option does with the cell.
_MODES: dict[str, Callable[[_Cell], Any]] = {
    "--live": _start_session,
    "--quiz": partial(_record, quiz=True),
}
#: The options that take a number, and the least that each may be.
_LIMITS = {"--max-ops": 1, "--max-bytes": 0}
_USAGE = f"Usage: %%tape [{' | '.join(_MODES)}] [name] [--max-ops N] [--max-bytes N]"


def _parse(line: str) -> tuple[Callable[[_Cell], Any], str, int, int]:
    """What to do with the cell, the name to keep its tape under, `max_ops` and `max_bytes`."""
    words, limits, rest = iter(line.partition("#")[0].split()), {}, []
    for word in words:
        option, equals, number = word.partition("=")
        if option not in _LIMITS:
            rest.append(word)
        elif option in limits:
            raise UsageError(f"%%tape was given {option} twice. {_USAGE}")
        else:
            limits[option] = _limit(option, number if equals else next(words, ""))
    modes = list(dict.fromkeys(word for word in rest if word.startswith("-")))
    name = " ".join(word for word in rest if word not in modes)
    if unknown := [option for option in modes if option not in _MODES]:
        raise UsageError(f"%%tape has no option {unknown[0]}. {_USAGE}")
    if len(modes) > 1:
        raise UsageError(f"%%tape takes either {' or '.join(modes)}, not both. {_USAGE}")
    if name and (not name.isidentifier() or keyword.iskeyword(name)):
        raise UsageError(f"%%tape takes one variable name, not {name!r}. {_USAGE}")
    run = _MODES[modes[0]] if modes else _record
    return run, name, limits.get("--max-ops", MAX_OPS), limits.get("--max-bytes", MAX_BYTES)


def _limit(option: str, text: str) -> int:
    try:
        return limit(option, float(text), _LIMITS[option])
    except ValueError:
        wanted = f"a number of at least {_LIMITS[option]}, such as 500_000 or 4e9"
        raise UsageError(f"{option} takes {wanted}{text and f', not {text!r}'}. {_USAGE}") from None


def _ends_in_semicolon(source: str) -> bool:
    """Whether the cell hides its last expression's value. IPython's own test of that came in version 8."""
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    code = [token.string for token in tokens if token.string.strip() and token.type != tokenize.COMMENT]
    return code[-1:] == [";"]


def _compile(shell: InteractiveShell, line: str, cell: str) -> tuple[CodeType, CodeType | None, bool]:
    """The cell's statements, its last expression if it ends in one, and whether a semicolon follows that."""
    __tracebackhide__ = True
    # IPython drops leading blank lines. They and the magic's own line count in the numbers on screen.
    blank_lines = cell[: len(cell) - len(cell.lstrip())].count("\n")
    source = f"# %%tape {line}".rstrip() + "\n" * (1 + blank_lines) + shell.transform_cell(cell)
    file = shell.compile.cache(source, shell.displayhook.prompt_count)
    tree = shell.transform_ast(shell.compile.ast_parse(source, file))
    compile_tree: Callable[..., CodeType] = shell.compile
    last = None
    with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if shell.autoawait else 0):
        if tree.body and isinstance(tree.body[-1], ast.Expr):
            last = compile_tree(ast.Expression(tree.body.pop().value), file, "eval")
        return compile_tree(tree, file, "exec"), last, _ends_in_semicolon(source)


def _add_await(lines: list[str]) -> list[str]:
    """IPython turns a magic's cell into one call, and awaits only what the text of that call awaits."""
    shell = get_ipython()
    if shell is None or len(lines) != 1 or not lines[0].startswith(_CALL):
        return lines
    try:
        line, cell = ast.literal_eval("(" + lines[0].removeprefix(_CALL))
        is_live = _parse(line)[0] is _start_session
    except (SyntaxError, ValueError, UsageError):  # it was written by hand, or the magic will report it
        return lines
    source = shell.transform_cell(cell)
    awaits = not is_live and shell.should_run_async(source, transformed_cell=source)
    return [f"await {lines[0]}"] if awaits else lines
