"""The tape behind `nbtensor record`, which runs a script as Python would."""

import builtins
import os
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType

from nbtensor.api.block_tape import BlockTape


class ScriptTape(BlockTape):
    def run(self, code: CodeType, argv: list[str]) -> BaseException | None:
        """Make this process the script's, record it, and return whatever it raised."""
        # Unlike runpy's, this module outlives the run, and no frame of a library's comes between.
        main, file = ModuleType("__main__"), code.co_filename
        loader = SourceFileLoader("__main__", file)
        vars(main).update(__file__=file, __cached__=None, __loader__=loader, __builtins__=builtins)
        sys.modules["__main__"], sys.argv = main, argv
        if not sys.flags.safe_path:
            sys.path[0] = os.path.dirname(os.path.realpath(file))
        # Otherwise a tape inside the script would return gradients that require grad.
        self._recorder.differentiates = False
        try:
            with self:
                exec(code, vars(main))
        except BaseException as error:
            return error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
        finally:
            self._recorder.name_variables(vars(main))
        return None
