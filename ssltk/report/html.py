"""Fill a template, with everything escaped and no secret."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ssltk import urls


def render(template: str, /, **content: Any) -> str:
    environment = Environment(
        loader=PackageLoader("ssltk.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: urls.shareable(value) if type(value) is str else value,
    )
    return environment.get_template(template).render(**content)
