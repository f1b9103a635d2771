"""Puts back what a run changes besides tensors: random generators, and attributes such as `self.cache`."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

STATEFUL = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler)


@contextmanager
def preserve_state(owners: Iterable[object]) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        before = [(holder, holder.copy()) for owner in owners for holder in _holders(owner)]
        undo.callback(_refill, before)
        yield


def _holders(owner: object) -> list[Any]:
    found = [vars(owner), *vars(owner).values()]
    if isinstance(owner, Optimizer):
        found += [*vars(owner).get("state", {}).values(), *vars(owner).get("param_groups", ())]
    return [holder for holder in found if issubclass(type(holder), dict | list | set)]


def _refill(before: list[tuple[Any, Any]]) -> None:
    for holder, contents in before:
        now, then = (side.values() if isinstance(side, dict) else side for side in (holder, contents))
        if len(now) != len(then) or not all(map(is_, now, then)):
            holder.clear()
            (holder.extend if isinstance(holder, list) else holder.update)(contents)
