"""An edit from the viewer, which is a few words and numbers, as a change to a tensor."""

from collections.abc import Callable

import torch
from torch import Tensor

from nbtensor.recording import Value
from nbtensor.stepping.value_edits import Change
from nbtensor.view.schema import Json

_WAYS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"set": Tensor.fill_, "scale": Tensor.mul_}


def change_of(edit: Json, value: Value) -> Change:
    """All is checked here, since a gradient's change may not be made until the engine gets to it."""
    if edit["way"] not in _WAYS:
        raise ValueError(f"An edit is {' or '.join(_WAYS)}, not {edit['way']!r}.")
    way, number, index = _WAYS[edit["way"]], _number(str(edit["number"]), value), _index(edit["index"], value)

    def change(old: Tensor) -> Tensor:
        new = old.clone()
        way(new[index], number)
        return new

    return change


def _number(text: str, value: Value) -> Tensor:
    dtype, plain = value.dtype, text.replace("−", "-").replace(" ", "").lower()
    parse = complex if dtype.is_complex else float if dtype.is_floating_point else int
    try:
        return torch.tensor(parse({"true": "1", "false": "0"}.get(plain, plain)), dtype=dtype)
    except (ValueError, RuntimeError, OverflowError):
        kind = str(dtype).removeprefix("torch.")
        raise ValueError(
            f'"{text}" is not a number that `{value.name}`, of dtype {kind}, can hold.'
        ) from None


def _index(text: str, value: Value) -> tuple[int, ...]:
    """No index means every element, and a short one, as in torch, a row."""
    try:
        index = tuple(map(int, str(text).strip("[]() ").replace(",", " ").split()))
        if len(index) <= len(value.shape) and all(map(_is_within, index, value.shape)):
            return index
    except ValueError:
        pass
    raise ValueError(f"`{value.name}` has shape {tuple(value.shape)}, so it has no element [{text}].")


def _is_within(position: int, size: int) -> bool:
    return -size <= position < size
