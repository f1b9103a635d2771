"""The one way from the public objects up to `nbtensor.jupyter`, which scripts never need to import."""

from typing import Any


def jupyter() -> Any:
    """The functions that show things in a notebook. The first call imports IPython and ipywidgets."""
    from nbtensor.jupyter import display

    return display
