"""Writes a worksheet's pages as a PDF or as a web page."""

from nbtensor.common.assets import template
from nbtensor.export.figure import write_pdf
from nbtensor.export.files import format_name
from nbtensor.export.svg import svg_text
from nbtensor.export.worksheet.exercise import Exercise
from nbtensor.export.worksheet.sections import TITLE_TEXT, Jacobians, worksheet_pages
from nbtensor.file.places import FileTarget, name_of, writing
from nbtensor.recording import Recording


def write_worksheet(recording: Recording, place: FileTarget, format: str | None, jacobians: Jacobians) -> str:
    kind = format_name(place, format)
    if kind not in ("pdf", "html"):
        problem = f"as {format!r}" if format else f"to {name_of(place)}"
        raise ValueError(
            f'Cannot write a worksheet {problem}. End the name in .pdf or .html, or pass format="pdf".'
        )
    exercise = Exercise(recording)
    with writing(place) as file:
        pages = worksheet_pages(exercise, jacobians)
        if kind == "pdf":
            write_pdf(pages, file)
        else:
            pictures = [svg_text(page, f"page{at}-glyph") for at, page in enumerate(pages)]
            file.write(template("export", "worksheet.html").render(title=TITLE_TEXT, pages=pictures).encode())
    return name_of(place)
