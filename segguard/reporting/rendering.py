"""The Jinja environment for the HTML pages and the SVG charts in `templates/`."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from segguard.reporting import formatting, tables
from segguard.utils.logging import escape_control_characters


def render_template(template_name: str, **context: Any) -> Markup:
    """Render a file of `templates/`. A page extends `base.html.jinja` and imports `macros.html.jinja`."""
    return Markup(_get_environment().get_template(template_name).render(context))


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("segguard.reporting"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=_escape_expression,
    )
    environment.globals.update(formatting=formatting, tables=tables, read_asset=_read_asset)
    environment.filters.update(base64=_encode_base64, csp_hash=_compute_csp_hash)
    return environment


def _escape_expression(value: Any) -> Any:
    """Escape control characters, which XML forbids, and the surrogates of a file name that is not valid UTF-8."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return "\n".join(map(escape_control_characters, value.split("\n")))


def _read_asset(file_name: str) -> Markup:
    return Markup((files("segguard.reporting") / "templates" / file_name).read_text(encoding="utf-8"))


def _encode_base64(content: bytes) -> Markup:
    return Markup(base64.b64encode(content).decode())


def _compute_csp_hash(source: str) -> Markup:
    """Return the Content-Security-Policy expression that allows the inline script or style `source`."""
    return Markup("'sha256-{}'").format(_encode_base64(hashlib.sha256(source.encode()).digest()))
