"""Folds away what runs around a model and is no part of it: its constructors, and a trainer's bookkeeping."""

from collections.abc import Callable, Iterator
from itertools import accumulate, groupby
from operator import attrgetter

from nbtensor.recording import Op
from nbtensor.view.folds.fold import Child, Fold, around, first_of, last_of

#: The kinds of fold that come from the shape of the code, and not from a module or an optimiser.
_CODE = ("helper", "loop", "turn")


class OpCount:
    """How many of a child's ops pass a test, in constant time."""

    def __init__(self, ops: list[Op], test: Callable[[Op], bool]) -> None:
        self._before = list(accumulate(map(test, ops), initial=0))

    def __call__(self, child: Child) -> int:
        return self._before[last_of(child) + 1] - self._before[first_of(child)]


def is_model_op(op: Op) -> bool:
    """Whether a module ran it, or autograd follows it."""
    return bool(op.module or op.differentiable)


def _is_update(op: Op) -> bool:
    """Whether it is an optimiser's write to a weight. The ops of its closure are in its group too."""
    in_optimizer = op.group is not None and op.group.kind == "optimizer"
    return in_optimizer and any(
        value.previous and value.kind in ("parameter", "leaf") for value in op.outputs
    )


def fold_bookkeeping(root: Fold, ops: list[Op], libraries: set[str]) -> None:
    """`root` is as `nest` made it, and `libraries` are the files that are not the user's."""
    if (libraries or "Parameter" in map(attrgetter("name"), ops)) and any(map(is_model_op, ops)):
        _Bookkeeping(ops, libraries).fold_in(root, in_trainer=False)


class _Bookkeeping:
    """A trainer is a function of a library that calls a model and steps an optimiser."""

    def __init__(self, ops: list[Op], libraries: set[str]) -> None:
        self._libraries = libraries
        self._model_ops = OpCount(ops, is_model_op)
        self._module_ops = OpCount(ops, lambda op: bool(op.module))
        self._updates = OpCount(ops, _is_update)
        self._parameters_made = OpCount(ops, lambda op: op.name == "Parameter")

    def fold_in(self, fold: Fold, in_trainer: bool) -> None:
        in_trainer |= fold.file in self._libraries and bool(self._module_ops(fold) and self._updates(fold))
        if in_trainer and fold.kind != "loop":
            row = [part for child in fold.children for part in self._unwrapped(child)]
            fold.children = list(_merged(row, self._is_bookkeeping, "bookkeeping"))
        elif self._parameters_made(fold) and fold.kind != "loop":
            fold.children = list(_merged(fold.children, self._is_constructor, "constructors"))
        for child in fold.folds:
            has_any = in_trainer or self._parameters_made(child) or self._updates(child)
            if child.kind in _CODE and not child.bookkeeping and has_any:
                self.fold_in(child, in_trainer)

    def _unwrapped(self, child: Child) -> list[Child]:
        """A trainer calls the model from deep inside its own functions, whose boxes would hide it."""
        if isinstance(child, Op) or not (self._module_ops(child) or self._updates(child)):
            return [child]
        if child.kind == "helper":
            return [part for inner in child.children for part in self._unwrapped(inner)]
        if child.kind == "optimizer" and len(child.children) > 1:
            closure, *update = child.children
            if 0 < self._module_ops(closure) == self._module_ops(child):
                return [*self._unwrapped(closure), around(update, child.kind, child.name, child.type)]
        return [child]

    def _is_bookkeeping(self, child: Child) -> bool:
        if isinstance(child, Op):
            return not is_model_op(child) and bool(child.source and child.source.file in self._libraries)
        return not (self._model_ops(child) or self._updates(child))

    def _is_constructor(self, child: Child) -> bool:
        return isinstance(child, Fold) and self._parameters_made(child) > 0 and not self._model_ops(child)


def _merged(children: list[Child], test: Callable[[Child], bool], name: str) -> Iterator[Child]:
    """One fold for each run of children that pass the test. A single call keeps its own name."""
    for passes, found in groupby(children, test):
        run = list(found)
        if passes and (len(run) > 1 or isinstance(run[0], Fold)):
            only = run[0] if len(run) == 1 else None
            fold = only if isinstance(only, Fold) and only.kind == "helper" else around(run, "range", name)
            fold.bookkeeping = True
            yield fold
        else:
            yield from run
