"""Whether the viewer may offer to replay a recording on other numbers."""

from nbtensor.recording import Recording
from nbtensor.view.labels import shorten


def why_no_replay(recording: Recording) -> str | None:
    if all(op.call is None for op in recording.ops):
        return "This tape holds numbers but not the code that made them. To change one, run the code again."
    for value in recording.values:
        if value.op is None and value.previous is None and (value.data is None or value.data.is_meta):
            name = shorten(value.name)
            return (
                f"This tape has no numbers for {name}, so it cannot be replayed here. "
                "Record it on real tensors, with a max_bytes that has room for them."
            )
    return None
