"""Puts back what a run changes besides tensors: random generators, and attributes such as `self.cache`."""

from collections.abc import Iterable, Iterator
from operator import is_
from typing import Any

from torch.optim import Optimizer

from nbtensor.common.interrupts import context_manager
from nbtensor.common.torch_state import keep_rng


@context_manager
def preserve_state(owners: Iterable[object]) -> Iterator[None]:
    with keep_rng(), keep_attributes(owners):
        yield


@context_manager
def keep_attributes(owners: Iterable[object]) -> Iterator[None]:
    """Afterwards each object has the attributes that it had, and its lists, dicts and sets their items."""
    before = [(container, container.copy()) for owner in owners for container in _containers(owner)]
    try:
        yield
    finally:
        for container, contents in before:
            if len(container) != len(contents) or (contents and not _same_items(container, contents)):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(contents)


def _same_items(now: Any, before: Any) -> bool:
    """By identity, since `==` on tensors compares their elements."""
    return all(map(is_, now.values(), before.values()) if isinstance(now, dict) else map(is_, now, before))


def _containers(owner: object) -> list[Any]:
    found = [vars(owner), *vars(owner).values()]
    if isinstance(owner, Optimizer):
        found += [*vars(owner).get("state", {}).values(), *vars(owner).get("param_groups", ())]
    return [item for item in found if issubclass(type(item), (dict, list, set))]
