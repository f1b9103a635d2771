"""What a saved copy keeps of a tensor whose numbers have no room."""

import torch

from nbtensor.common.stats import Kept, stats
from nbtensor.view.numbers import encode_all
from nbtensor.view.schema import Json


def statistics(kept: Kept, digits: int) -> Json:
    """`Statistics` in extension/src/viewer/model/host.ts, with no histogram, to so many digits."""
    found = stats(kept)
    assert kept is not None and found is not None
    counts: Json = {"count": kept.shape.numel(), "nan": found.nan, "inf": found.inf, "zeros": found.zeros}
    if counts["count"] == found.nan + found.inf:
        return counts
    finite = {name: number for name, number in found._asdict().items() if name not in counts}
    numbers = encode_all(torch.tensor([*finite.values()], dtype=torch.float64, device="cpu"), digits)
    return {**counts, "finite": dict(zip(finite, numbers, strict=True))}
