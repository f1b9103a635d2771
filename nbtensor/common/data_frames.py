"""Tables for pandas, which users need not have installed."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)


def data_frame(data: Any, **options: Any) -> Any:
    """`pandas.DataFrame(data, **options)`."""
    try:
        pandas = importlib.import_module("pandas")
    except ImportError:
        raise ImportError("to_pandas needs pandas. Install it with `pip install pandas`.") from None
    return pandas.DataFrame(data, **options)


def with_columns(*names: str) -> Callable[[Class], Class]:
    """Makes `dataclasses.asdict` give only these fields of a dataclass's instances.

    `pandas.DataFrame(items)` calls it, and it would follow the links between ops and values for ever.
    An instance lists its other fields as init-only, which `asdict` skips and `replace` still copies.
    """

    def decorate(cls: Class) -> Class:
        listed = [
            (f.name, Any if f.name in names else dataclasses.InitVar, None) for f in dataclasses.fields(cls)
        ]
        for_instances = getattr(dataclasses.make_dataclass(cls.__name__, listed), _FIELDS)
        setattr(cls, _FIELDS, _Fields(getattr(cls, _FIELDS), for_instances))
        return cls

    return decorate


_FIELDS = "__dataclass_fields__"


class _Fields:
    def __init__(self, for_class: object, for_instances: object) -> None:
        self._for_class, self._for_instances = for_class, for_instances

    def __get__(self, instance: object, owner: type) -> object:
        return self._for_class if instance is None else self._for_instances
