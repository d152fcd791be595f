"""Filling the templates, which escape everything that they are given."""

import base64
import io
import warnings
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.figure import Figure

from pmam_plugin.files import write_text

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("pmam_plugin.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(path: Path, template: str, **content: object) -> None:
    """Fill one of the templates with `content`."""
    write_text(path, TEMPLATES.get_template(template).render(content))


def data_address(kind: str, content: bytes) -> str:
    """An address that holds `content` itself, whose media type is `kind`."""
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def embedded(figure: Figure) -> str:
    """As SVG with real text, so that the browser's fonts cover names in any script."""
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings(action="ignore"):
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return data_address("image/svg+xml", buffer.getvalue())
