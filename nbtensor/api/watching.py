"""A monitor for a whole script, which saves each kept step at once, so that it outlives a crash."""

from collections.abc import Callable
from itertools import count
from pathlib import Path

from torch import distributed

from nbtensor.api.kept_steps import Shelf
from nbtensor.api.monitor import MonitorRun
from nbtensor.api.tape import Tape
from nbtensor.common.words import counted
from nbtensor.monitoring.history import Alarm


class Watch:
    """`run` finds the models by itself. Files are named `stem`, then the step. None is overwritten."""

    def __init__(
        self, shelf: Shelf, stem: Path, stops: bool, whole_source: bool, say: Callable[[str], None]
    ) -> None:
        self._shelf, self._stem, self._whole_source, self._say = shelf, stem, whole_source, say
        self._files: dict[int, Path] = {}
        self._told: set[Alarm] = set()
        shelf.on_tape = self._save
        self.run = MonitorRun(None, stops, shelf, self._tell)

    def summary(self) -> str:
        if not self.run.history["step"].size:
            return "the script trained no nn.Module, so nothing was watched"
        missed = sorted(self._shelf.chosen - self._files.keys())
        note = f"; step {missed[0]} was not kept" if missed else ""
        return f"finished with {counted(len(self.run.alarms), 'alarm')}{note}"

    def _tell(self, alarm: Alarm) -> None:
        """Every rank has the same alarms, so only the one at fault, or else the first, prints each."""
        if alarm not in self._told and (_rank() or 0) == (alarm.rank or 0):
            self._say(alarm.message)
        self._told.add(alarm)

    def _save(self, step: int, tape: Tape) -> None:
        for alarm in self.run.alarms[-2:]:
            self._tell(alarm)
        name = f"{self._stem.name}-step-{step}" + ("" if _rank() is None else f"-rank-{_rank()}")
        paths = (self._stem.with_name(f"{name}{f'-{n}' * (n > 1)}.nbtape") for n in count(1))
        path = self._files.get(step) or next(path for path in paths if not path.exists())
        try:
            tape.include_source(self._whole_source).save(path)
            self._files[step] = path
            self._say(f"saved {path}")
            for dropped in self._files.keys() - self._shelf.tapes.keys():
                self._files[dropped].unlink(missing_ok=True)
                self._say(f"removed {self._files.pop(dropped)}, to stay within --max-tapes")
        except Exception as error:  # a full disk must not end the run
            self._say(f"warning: could not save {path}: {error}")


def _rank() -> int | None:
    return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else None
