"""Checks what `tape.label` is given, and makes plain data of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from nbtensor.axes.analysis import axes_of
from nbtensor.common.torch_state import unobserved
from nbtensor.common.words import counted, dtype_text, shape_text
from nbtensor.recording import Value
from nbtensor.recording.declarations import Declaration


def declare(
    value: Value,
    earlier: Sequence[Declaration],
    names: Sequence[str | None] = (),
    labels: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
) -> list[Declaration]:
    """The `earlier` declarations with this one last. It adds to what they said of the same value."""
    _check_names(value, names)
    blank = Declaration(value.index, (None,) * len(value.shape))
    old = next((each for each in earlier if each.value == value.index), blank)
    others = [each for each in earlier if each is not old]
    given = tuple(new or name for new, name in zip(names or blank.names, old.names, strict=True))
    axes = axes_of(value.recording, [*others, Declaration(value.index, given)])
    listed, token_axis, tokens = dict(old.labels), old.token_axis, old.tokens
    with unobserved():
        if tokenizer is not None:
            tokens = _tokens(value, tokenizer)
            is_batch_last = len(value.shape) == 2 and "batch" in (given[1], axes.roles(value, 1)[0][0])
            token_axis = 0 if is_batch_last and given[0] != "batch" else len(value.shape) - 1
            listed.pop(token_axis, None)
        for keyword, items in (labels or {}).items():
            places = _axes_called(keyword, value, axes.names(value))
            texts = _texts(keyword, items)
            for at in places:
                if len(texts) != value.shape[at]:
                    raise ValueError(
                        f"{keyword} has {counted(len(texts), 'label')}, but that axis of {value.name} has "
                        f"{counted(value.shape[at], 'position')}. Give one label for each."
                    )
                listed[at] = texts
    return [*others, Declaration(value.index, given, listed, token_axis, tokens)]


def _check_names(value: Value, names: Sequence[Any]) -> None:
    for name in names:
        if name is not None and not isinstance(name, str):
            raise TypeError(
                f"An axis's name must be a string or None, not {type(name).__name__}. Give the names one by "
                'one, and labels by keyword: tape.label(x, "batch", "colour", colour=["red", "green"]).'
            )
        if name is not None and not name.strip():
            raise ValueError("An axis's name cannot be empty. Give None to leave an axis as it is.")
    if names and len(names) != len(value.shape):
        raise ValueError(
            f"{value.name} has {counted(len(value.shape), 'axis', 'axes')} ({shape_text(value.shape)}), but "
            f"got {counted(len(names), 'name')}. Give one for each axis, with None to leave one as it is."
        )


def _axes_called(keyword: str, value: Value, names: Sequence[str | None]) -> list[int]:
    # `class` cannot be written as a keyword, but `class_` can.
    wanted = keyword if keyword in names else keyword.removesuffix("_")
    if wanted not in names:
        raise ValueError(
            f"{value.name} has no axis named {keyword!r}: its axes are {tuple(names)}. "
            "Use one of those, or give a name for each axis before the labels."
        )
    return [at for at, name in enumerate(names) if name == wanted]


def _texts(keyword: str, items: Any) -> tuple[str, ...]:
    if isinstance(items, Mapping):  # such as a Hugging Face model's `id2label`
        if set(items) != set(range(len(items))):
            raise ValueError(f"{keyword} is a dict, so its keys must be the positions 0, 1, 2 and so on.")
        items = [items[at] for at in range(len(items))]
    items = items.tolist() if hasattr(items, "tolist") else items
    if isinstance(items, set | frozenset) or not isinstance(items, Iterable):
        raise TypeError(f"{keyword} must be a list of labels in order, not {type(items).__name__}.")
    return tuple(map(str, items))


def _tokens(value: Value, tokenizer: Any) -> dict[int, str]:
    dtype = value.dtype
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool or len(value.shape) not in (1, 2):
        raise ValueError(
            f"A tokenizer needs token ids, which are integers with one or two axes, but {value.name} is "
            f"{dtype_text(dtype)}{list(value.shape)}. Label the ids, and the tokens spread from there."
        )
    if value.data is None:
        raise ValueError(
            f"The tape did not keep the numbers of {value.name}. Record with a larger max_bytes."
        )
    text_of, tokens = _reader(tokenizer), {}
    # A negative id, such as the -100 that a loss ignores, is no token.
    for each in sorted(each for each in set(value.data.flatten().tolist()) if each >= 0):
        try:
            text = text_of(each)
        except LookupError:
            text = None
        if text is None:
            raise ValueError(f"{value.name} has the id {each}, which this tokenizer does not know.")
        tokens[each] = str(text)
    return tokens


def _reader(tokenizer: Any) -> Callable[[int], Any]:
    if hasattr(tokenizer, "convert_ids_to_tokens"):
        return lambda each: tokenizer.convert_ids_to_tokens([each])[0]
    if hasattr(tokenizer, "id_to_token"):
        return lambda each: tokenizer.id_to_token(each)
    if hasattr(tokenizer, "decode"):
        return lambda each: tokenizer.decode([each])
    if isinstance(tokenizer, Mapping | Sequence) and not isinstance(tokenizer, str):
        return lambda each: tokenizer[each]
    raise TypeError(
        "tokenizer must have convert_ids_to_tokens, id_to_token or decode, or be a list or dict from id to "
        f"token, not {type(tokenizer).__name__}."
    )
