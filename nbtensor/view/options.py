"""Where a viewer opens."""

import operator
from typing import SupportsIndex

from nbtensor.view.schema import Json

#: The inspector's tabs, as extension/src/viewer/features.tsx names them.
TABS = ("Chain rule", "Value", "Gradient", "Why", "Attention", "Tape", "Findings", "Parameters", "What if")
_PRECISION = 3


def viewer_options(steps: int, *, step: int | None, tab: str | None, precision: int | None) -> Json:
    """Checks `show`'s arguments against a timeline of so many steps."""
    if step is not None:
        step = whole_number("step", step, -steps - 1, steps) % (steps + 1)
    if tab is not None:
        names = {name.casefold(): name for name in TABS}
        if not isinstance(tab, str) or tab.casefold() not in names:
            error = ValueError if isinstance(tab, str) else TypeError
            raise error(f"tab must be one of {', '.join(map(repr, TABS))}, not {tab!r}")
        tab = names[tab.casefold()]
    precision = _PRECISION if precision is None else whole_number("precision", precision, 1, 17)
    return {"step": step, "tab": tab, "precision": precision}


def whole_number(name: str, given: object, low: int, high: int | None = None) -> int:
    expected = f"{name} must be a whole number from {low} {'up' if high is None else f'to {high}'}"
    if isinstance(given, bool) or not isinstance(given, SupportsIndex):
        raise TypeError(f"{expected}, not {given!r}")
    number = operator.index(given)
    if number < low or (high is not None and number > high):
        raise ValueError(f"{expected}, not {number}")
    return number
