"""The package's files that are not Python: the built viewer, and templates."""

from functools import cache
from pathlib import Path

import jinja2

STATIC = Path(__file__).parent.parent / "static"


def read_static(name: str) -> bytes:
    try:
        return (STATIC / name).read_bytes()
    except FileNotFoundError:
        advice = "Run `npm ci && npm run build` in extension/."
        raise RuntimeError(f"The viewer is not built: {STATIC / name} is missing. {advice}") from None


@cache
def template(package: str, name: str) -> jinja2.Template:
    """A template from the `templates` folder of one of our packages. Whatever is filled in is escaped."""
    loader = jinja2.PackageLoader(f"nbtensor.{package}")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template(name)
