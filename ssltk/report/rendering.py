"""Fill a template, with everything escaped, and write the page."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ssltk import files


def render(template: str, file: Path, **content: Any) -> None:
    loader = PackageLoader("ssltk.report")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    files.write_text(file, environment.get_template(template).render(**content))
