"""`%%tape`: runs a cell under a tape, and shows the viewer."""

import ast
import keyword
from collections.abc import Callable
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand, output_can_be_silenced
from IPython.display import display

from nbtensor.cell_tape import CellTape

_USAGE = "Usage: %%tape [name]"


@magics_class
class TapeMagics(Magics):
    @no_var_expand
    @output_can_be_silenced
    @cell_magic
    def tape(self, line: str, cell: str) -> Any:
        """Record this cell's torch code, and step through it forward and backward.

        Usage::

            %%tape [name]
            y = torch.tanh(w * x + b)
            loss = (y - 1) ** 2
            loss.backward()

        The cell runs as any cell does, and the viewer appears below it. With a `name`, the tape is
        kept in that variable: try `name["y"].grad`, `name.ops` or `print(name)`.

        If the cell calls no backward, the tape differentiates the last scalar that requires grad.
        That leaves every `.grad` alone and keeps the graph, so a later `backward()` still works.
        Gradients reach only tensors made with `requires_grad=True`, and modules' parameters.

        Click the viewer, then use the arrow keys to step, and Home and End to jump.
        """
        __tracebackhide__ = True
        name = _variable(line)
        shell = self.shell
        assert shell is not None
        statements, last = _compile(shell, line, cell)
        tape = CellTape(shell.user_ns)
        try:
            with tape:
                exec(statements, shell.user_global_ns, shell.user_ns)
                return last and eval(last, shell.user_global_ns, shell.user_ns)
        finally:
            if name:
                shell.user_ns[name] = tape
            display(tape)


def _variable(line: str) -> str:
    words = line.partition("#")[0].split()
    if flags := [word for word in words if word.startswith("-")]:
        raise UsageError(f"%%tape has no option {flags[0]}. {_USAGE}")
    name = " ".join(words)
    if name and (not name.isidentifier() or keyword.iskeyword(name)):
        raise UsageError(f"%%tape takes one variable name, not {name!r}. {_USAGE}")
    return name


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
