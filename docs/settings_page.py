"""docs/settings.md, written from the settings' own descriptions. `make settings` runs this module."""

import inspect
import json
import sys
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from pmam_plugin.config.run_settings import Config

INTRODUCTION = """# Settings

<!-- `make settings` writes this page from pmam_plugin/config. Change the descriptions there. -->

Give any of these as `KEY=VALUE` or in a YAML file; [Training](training.md#settings) says how. The defaults are those
before a [preset](../pmam_plugin/presets) is applied, and `RUN/config.yaml` has the values that a run used. Lengths are
in seconds.
"""


class _Group(NamedTuple):
    prefix: str
    defaults: BaseModel
    architecture: str | None = None  # of the model that it belongs to


def settings_page() -> str:
    """A table for each group of settings."""
    sections = [INTRODUCTION]
    shown: list[_Group] = []
    for group in _groups(_Group("", Config())):
        twin = next((other for other in shown if other.defaults == group.defaults), None)
        body = f"As `{twin.prefix[:-1]}`.\n" if twin else _table(group)
        sections.append(f"## {_heading(group)}\n\n{body}")
        shown.append(group)
    return "\n".join(sections)


def _groups(group: _Group) -> Iterator[_Group]:
    yield group
    for name, field in type(group.defaults).model_fields.items():
        default = getattr(group.defaults, name)
        key = f"{name}.NAME" if isinstance(default, dict) else name
        for kind in _kinds_of_group(field):
            defaults = default if isinstance(default, kind) else kind()
            architecture = getattr(defaults, "architecture", group.architecture)
            yield from _groups(_Group(f"{group.prefix}{key}.", defaults, architecture))


def _kinds_of_group(field: FieldInfo) -> list[type[BaseModel]]:
    kinds = (field.annotation, *get_args(field.annotation))
    return [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]


def _heading(group: _Group) -> str:
    if not group.prefix:
        return "The run"
    return f"`{group.prefix[:-1]}`" + (f", with `architecture: {group.architecture}`" if group.architecture else "")


def _table(group: _Group) -> str:
    kind = type(group.defaults)
    values = group.defaults.model_dump(mode="json")
    lines = [_one_line(inspect.getdoc(kind)), "", "| Setting | Default | Description |", "|---|---|---|"]
    for name, field in kind.model_fields.items():
        if not field.exclude:
            lines.append(f"| `{group.prefix}{name}` | {_default(values[name], field)} | {_description(field)} |")
    return "\n".join(lines) + "\n"


def _default(value: Any, field: FieldInfo) -> str:
    if value and _kinds_of_group(field):
        return "Below"
    return "`" + json.dumps(value).replace('"', "") + "`"


def _description(field: FieldInfo) -> str:
    text = _one_line(field.description)
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    if len(choices) > 1 and not all(f"`{choice}`" in text for choice in choices):
        text += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    return text


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split()).replace("|", "\\|")


if __name__ == "__main__":
    sys.stdout.buffer.write(settings_page().encode())
