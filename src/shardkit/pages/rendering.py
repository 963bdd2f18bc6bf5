"""Fill a Jinja template, with the functions of `numbers` as its filters.

Keys and class names come from users' files, so every value that is not `Markup` is shown as text:
HTML in it is escaped, and characters that do not print are spelled out.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from shardkit.pages import numbers
from shardkit.text import counted, format_size, printable


def render(template: str, /, **values: Any) -> str:
    """Fill a template from `templates/`. Using a value that was not given is an error."""
    return _environment().get_template(template).render(values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shardkit.pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        compact=numbers.compact,
        counted=counted,
        dollars=numbers.dollars,
        duration=numbers.duration,
        number=numbers.number,
        percent=numbers.percent,
        ratio=numbers.ratio,
        size=format_size,
    )
    return environment


def _visible(value: Any) -> Any:
    """Spell out what would reorder the text around a name, or could not be saved as UTF-8."""
    if isinstance(value, str) and not isinstance(value, Markup) and not value.isprintable():
        return printable(value, keep="\n")
    return value
