"""Fill a template, with everything escaped and no secret, and write the page."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ssltk import files, urls


def render(template: str, file: Path, ours: files.Ours | None = None, /, **content: Any) -> None:
    environment = Environment(
        loader=PackageLoader("ssltk.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: urls.cleaned(value) if type(value) is str else value,
    )
    page = environment.get_template(template).render(**content)
    with files.replacing(file, ours) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
