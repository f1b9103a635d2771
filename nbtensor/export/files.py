"""`tape.export`: which steps go into which files."""

import os
import re
from collections.abc import Iterable

from nbtensor.export.formats import FORMATS, ExportJob, Format
from nbtensor.file.places import FileTarget, name_of, writing
from nbtensor.recording import Recording
from nbtensor.view.explanations import Explainer
from nbtensor.view.options import whole_number

Steps = int | str | Iterable[int] | None

#: A call writes at most so many pictures: a long tape has hundreds of thousands of steps.
MAX_PICTURES = 2000
_FIELD = re.compile(r"\{step(?::(\d{0,2}d?))?\}")


def export(
    recording: Recording,
    place: FileTarget,
    step: Steps,
    depth: int | None,
    format: str | None,
    explainer: Explainer,
    quiz: bool,
    explain: bool,
) -> list[str]:
    kind = format_of(place, format)
    if quiz and kind is not FORMATS["html"]:
        raise ValueError(f"A quiz needs the viewer, so export it as .html, not to {name_of(place)}.")
    if not isinstance(explain, bool):
        raise TypeError(f"explain must be True or False, not {explain!r}.")
    if explain and kind is FORMATS["dot"]:
        raise ValueError("Graphviz cannot set formulas. With explain=True, export as .svg, .png or .pdf.")
    depth = None if depth is None else whole_number("depth", depth, 0)
    job = ExportJob(recording, depth, explainer, quiz, explain)
    files = planned(place, kind, step, len(recording.steps))
    for target, steps in files:
        with writing(target) as file:
            kind.write(job, steps, file)
    return [name_of(target) for target, _ in files]


def format_name(place: FileTarget, format: str | None) -> str:
    """The format that was asked for, or else the suffix, in lower case and without its dot."""
    name = name_of(place)
    # In a chained URL, the file's own name comes first.
    suffix = os.path.splitext(name.partition("::")[0] if "://" in name.partition("::")[0] else name)[1]
    return str(format or suffix).lower().removeprefix(".")


def format_of(place: FileTarget, format: str | None = None) -> Format:
    name, wanted = name_of(place), format_name(place, format)
    if wanted not in FORMATS:
        known = ", ".join(f".{known}" for known in FORMATS)
        problem = f"as {format!r}" if format else f"to {name}, whose name gives no format"
        advice = " To save the tape itself, use tape.save." if wanted == "nbtape" else ""
        raise ValueError(f"Cannot export {problem}. The formats are {known}.{advice}")
    return FORMATS[wanted]


def planned(place: FileTarget, kind: Format, step: Steps, end: int) -> list[tuple[FileTarget, list[int]]]:
    """Each file with its steps. Several go to numbered files, unless they can be the pages of one."""
    name, is_path = name_of(place), isinstance(place, str | os.PathLike)
    has_field = is_path and _FIELD.search(name) is not None
    if (step is None and has_field) or (isinstance(step, str) and step == "all"):
        step = range(end + 1)
    several = isinstance(step, Iterable) and not isinstance(step, str) and getattr(step, "ndim", 1) > 0
    given: Iterable[object] = step if several else [end if step is None else step]  # type: ignore[assignment]
    steps = [whole_number("step", one, -end - 1, end) % (end + 1) for one in given]
    if not 0 < len(steps) <= MAX_PICTURES:
        raise ValueError(
            f"One call writes from 1 to {MAX_PICTURES:,} pictures, not {len(steps):,}. "
            "Choose some steps, as in step=range(10)."
        )
    if not has_field and (kind.has_pages or not several):
        return [(place, steps)]
    if not is_path:
        raise ValueError("An open file can hold several steps only as a PDF. Give a path.")
    template = name if has_field else "-{step}".join(os.path.splitext(name))
    return [(_numbered(template, one, len(str(end))), [one]) for one in steps]


def _numbered(template: str, step: int, digits: int) -> str:
    """Zeros pad a number unless its field says otherwise, so that the files sort in order."""
    return _FIELD.sub(lambda field: format(step, field[1] or f"0{digits}"), template)
