"""Shares each update's numbers between the monitors of ranks that train one model together.

It uses torch.distributed's store, and no collective. A collective would hang if only some ranks had a
monitor, and could pair up with one of the program's own.
"""

import contextlib
import json
import math
import statistics
import uuid
from collections.abc import Mapping
from datetime import timedelta
from itertools import count
from typing import Any

from torch import Tensor, distributed, nn

from nbtensor.monitoring.layers import Layers
from nbtensor.monitoring.sizes import is_distributed

#: A rank whose monitor does not answer within this time is not asked again.
_PATIENCE = timedelta(seconds=30)
#: One rank stands out if its number is so many times that of the others.
_STANDS_OUT = 2.0

Report = dict[str, Any]
#: The numbers of this process's monitors. Each shares with the monitors that have its number on other ranks.
_slots: set[int] = set()


class Ranks:
    """Before a backward pass, each monitor posts the key under which its next report will be.

    The pass sums gradients over all the ranks. So once it is over, each rank knows whom to wait for.
    """

    def __init__(self, members: list[int]) -> None:
        self.members, self.own = members, distributed.get_rank()
        self._slot = next(slot for slot in count() if slot not in _slots)
        _slots.add(self._slot)
        self._store = distributed.distributed_c10d._get_default_store()
        self._name, self._sent = f"nbtensor/{uuid.uuid4().hex}", 0
        #: By rank, the key that it was last waited for at.
        self._awaited: dict[int, str] = {}
        self._silent: set[int] = set()

    def announce(self) -> None:
        self._store.set(self._address(self.own), f"{self._name}/{self._sent}")

    def exchange(self, report: Report) -> dict[int, Report]:
        """The reports of the ranks that have a monitor, by rank."""
        store, keys = self._store, {}
        for rank in set(self.members) - self._silent - {self.own}:
            if rank in self._awaited or store.check([self._address(rank)]):
                key = store.get(self._address(rank)).decode()
                if key and key != self._awaited.get(rank):
                    keys[rank] = self._awaited[rank] = key
        store.set(f"{self._name}/{self._sent}", json.dumps(report))
        if self._sent > 1:
            store.delete_key(f"{self._name}/{self._sent - 2}")
        self._sent += 1
        reports = {self.own: report}
        for rank, key in keys.items():
            try:
                store.wait([key], _PATIENCE)
                if found := json.loads(store.get(key)):
                    reports[rank] = found
            except RuntimeError:
                self._silent.add(rank)
        return dict(sorted(reports.items()))

    def leave(self) -> None:
        """Answer whoever may be waiting. The store has gone already if its rank's process has ended."""
        _slots.discard(self._slot)
        if distributed.is_initialized():
            with contextlib.suppress(RuntimeError):
                self._store.set(self._address(self.own), "")
                self._store.set(f"{self._name}/{self._sent}", "null")

    def _address(self, rank: int) -> str:
        return f"nbtensor/monitor {self._slot}/rank {rank}"


def find_ranks(layers: Layers, caller: nn.Module | None) -> Ranks | None:
    """None unless the model is sharded, or is in or under a `DistributedDataParallel`, such as `caller`."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return None
    members: set[int] = set()
    for module in caller, *(layer.module for layer in layers.modules.values()):
        if isinstance(module, nn.parallel.DistributedDataParallel) and any(
            id(tensor) in layers.parameters for tensor in module.parameters()
        ):
            members.update(distributed.get_process_group_ranks(module.process_group))
    sharded: list[Any] = [tensor for tensor, _ in layers.parameters.values() if is_distributed(tensor)]
    for mesh in {tensor.device_mesh for tensor in sharded}:
        members.update(mesh.mesh.flatten().tolist())
    return Ranks(sorted(members)) if len(members) > 1 else None


def shard_count(tensor: Any) -> int:
    """Into how many different parts a parameter is cut."""
    if not is_distributed(tensor):
        return 1
    axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in axes if not placement.is_replicate())


def whole_norm(parameter: Tensor, parts: list[float]) -> float:
    """From the norm of each rank's part. Several ranks may hold the same part."""
    return math.hypot(*parts) * math.sqrt(shard_count(parameter) / len(parts))


def standing_out(numbers: Mapping[int, float]) -> int | None:
    """The first rank whose number is not finite, or else the one whose number is far above the others'."""
    if (spoiled := next((rank for rank, n in numbers.items() if not math.isfinite(n)), None)) is not None:
        return spoiled
    if len(numbers) < 2:
        return None
    top = max(numbers, key=numbers.__getitem__)
    others = statistics.median(abs(number) for rank, number in numbers.items() if rank != top)
    return top if numbers[top] > _STANDS_OUT * others else None
