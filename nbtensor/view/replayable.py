"""Whether the viewer may offer to replay a recording on other numbers."""

from nbtensor.recording import Recording
from nbtensor.view.labels import shorten


def why_no_replay(recording: Recording) -> str | None:
    if recording.loaded:
        return "Trying other numbers needs the original program, and this tape was loaded from a file."
    for value in recording.values:
        if value.op is None and value.previous is None and (value.data is None or value.data.is_meta):
            name = shorten(value.name)
            return (
                f"This tape has no numbers for {name}, so it cannot be replayed here. "
                "Record on real tensors, with a max_bytes that has room for them."
            )
    return None
