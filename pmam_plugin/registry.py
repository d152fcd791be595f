"""Parts that are found by name."""

from importlib.metadata import entry_points
from typing import TypeVar

from pmam_plugin.errors import InputError, suggestion

Part = TypeVar("Part")


class Registry(dict[str, Part]):
    """A dictionary that other packages extend through the entry-point group `pmam_plugin.<group>`."""

    def __init__(self, group: str, **parts: Part) -> None:
        super().__init__(parts)
        self.group = group

    def __missing__(self, name: str) -> Part:
        installed = entry_points(group=f"pmam_plugin.{self.group}")
        if name not in installed.names:
            raise InputError(f"'{name}' is not among the {self.group}. {suggestion(name, {*self, *installed.names})}")
        self[name] = installed[name].load()
        return self[name]
