"""Folds repeated runs of ops, and removes folds that hold too little to need a box."""

from collections.abc import Hashable

from nbtensor.recording import Op
from nbtensor.view.folds.fold import Child, Fold, around, first_of, last_of

#: Fewer repeats, or fewer ops in all, read better written out.
_MIN_COUNT, _MIN_OPS = 3, 8
#: Two turns of a loop fold too if they are this long.
_LONG_TURN = 8
#: How many periods are tried from each place, and how often repeats are sought among repeats.
_PERIODS, _ROUNDS = 4, 3
_MAX_LISTED = 12
_UNNAMED = ("forward", "__call__", "<")


def simplify(root: Fold, *, fold_repeats: bool) -> None:
    """Works from the inside out, so that each fold's children are final before it is looked at."""
    for fold in reversed(list(root.walk())):
        if fold.kind == "loop":
            continue
        fold.children = [kept for child in fold.children for kept in _kept(child, fold_repeats)]
        only = fold.children[0] if len(fold.children) == 1 else None
        if isinstance(only, Fold) and only.kind == "helper" and fold.kind not in ("turn", "helper"):
            fold.children = only.children
        for _ in range(_ROUNDS if fold_repeats else 0):
            if len(fold.children) < _MIN_COUNT or not _fold_runs(fold):
                break


def _kept(child: Child, fold_repeats: bool) -> list[Child]:
    """The child itself, or its contents if it needs no box."""
    if isinstance(child, Op):
        return [child]
    only = child.children[0] if len(child.children) == 1 else None
    if child.kind == "loop":
        return _loop(child, fold_repeats)
    if child.kind == "helper" and not child.bookkeeping and (only or child.name.startswith(_UNNAMED)):
        return child.children
    if child.kind == "module" and isinstance(only, Fold) and only.kind == "repeat":
        only.type, only.module, only.group = child.name, child.type, child.group
        return [only]
    return child.children if child.kind == "module" and isinstance(only, Op) else [child]


def _loop(loop: Fold, fold_repeats: bool) -> list[Child]:
    turns = [turn.children for turn in loop.folds]
    inside = [child for turn in turns for child in turn]
    # A loop over a model's layers folds by what they are, which need not be all alike.
    over_layers = len(inside) == len(turns) and all(_is_module(child) for child in inside)
    is_long = len(inside) >= 2 * _LONG_TURN or any(isinstance(c, Fold) and c.bookkeeping for c in inside)
    enough = len(turns) >= _MIN_COUNT or (len(turns) > 1 and is_long)
    return (
        [_repeat(turns)] if fold_repeats and enough and loop.size >= _MIN_OPS and not over_layers else inside
    )


def _is_module(child: Child) -> bool:
    if isinstance(child, Fold):
        return child.kind == "module" or bool(child.module)
    # A module of one op has no fold, and that op makes its result.
    group = child.group
    return group is not None and group.kind == "module" and set(group.outputs) <= set(child.outputs)


def _type(child: Child) -> str:
    """The class or function that a child is a call of, if any."""
    if isinstance(child, Op):
        return child.group.type if child.group and _is_module(child) else ""
    called = {"module": child.type, "helper": child.name, "function": child.name, "recompute": child.name}
    return called.get(child.kind, child.module)


def _repeat(turns: list[list[Child]], name: str = "loop") -> Fold:
    types, *others = {tuple(map(_type, turn)) for turn in turns}
    if not others and all(types) and len(types) <= 3:
        name = types[0] if len(types) == 1 else f"({', '.join(types)})"
    children: list[Child] = []
    for number, turn in enumerate(turns, 1):
        whole = (
            turn[0]
            if len(turn) == 1 and isinstance(turn[0], Fold)
            else around(turn, "turn", f"turn {number}")
        )
        whole.turn = number
        children.append(whole)
    repeat = around(children, "repeat", f"{name} × {len(turns)}")
    repeat.count, repeat.abridged = len(turns), len(turns) > _MAX_LISTED
    return repeat


def _repeat_key(child: Child) -> Hashable:
    if called := _type(child):
        return called
    if isinstance(child, Fold):
        return child.kind, child.name.partition(" × ")[0]
    return child.name, child.source and (child.source.line, child.source.column)


def _fold_runs(fold: Fold) -> bool:
    """Folds each run of similar children that comes from no loop in the source. Says if there was one."""
    children, keys = fold.children, list(map(_repeat_key, fold.children))
    count = len(keys)
    following = [count] * (count + 1)
    latest: dict[Hashable, int] = {}
    for index in reversed(range(count)):
        following[index], latest[keys[index]] = latest.get(keys[index], count), index
    # For each period, where its match broke off. No stretch is compared twice, which keeps this linear.
    broke: dict[int, int] = {}
    folded: list[Child] = []
    start = 0
    while start < count:
        stop, period, other = start + 1, 0, start
        for _ in range(_PERIODS):
            other = following[other]
            step = other - start
            if other == count or start + _MIN_COUNT * step > count:
                break
            end = max(start, broke.get(step, 0))
            while end + step < count and keys[end] == keys[end + step]:
                end += 1
            broke[step] = end
            turns = (end - start) // step + 1
            if turns >= _MIN_COUNT and start + turns * step >= stop + (step if period else 0):
                stop, period = start + turns * step, step
        if period and last_of(children[stop - 1]) - first_of(children[start]) + 1 >= _MIN_OPS:
            name = head.name if period == 1 and isinstance(head := children[start], Op) else "loop"
            folded.append(_repeat([children[i : i + period] for i in range(start, stop, period)], name))
            start = stop
        else:
            folded.append(children[start])
            start += 1
    fold.children = folded
    return len(folded) < count
