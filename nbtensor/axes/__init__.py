"""Names for the axes of a recording's values, and labels for their positions.

`rules/` says what each op does with its axes, as the facts in `facts.py`. From those, `names.py` works out
the names, and `labels.py` where the user's labels apply. No numbers are read, other than token ids.
`meaning.py` chooses from the names how a tensor is drawn.
"""

from nbtensor.axes.analysis import Axes, axes_of
from nbtensor.axes.classes import Conflict
from nbtensor.axes.declaring import declare
from nbtensor.axes.labels import Labels
from nbtensor.axes.meaning import Meaning, meaning_of, meaning_of_attention

__all__ = [
    "Axes",
    "Conflict",
    "Labels",
    "Meaning",
    "axes_of",
    "declare",
    "meaning_of",
    "meaning_of_attention",
]
