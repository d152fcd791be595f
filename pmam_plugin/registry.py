"""Parts that are found by name."""

import inspect
import linecache
import sys
from collections.abc import Collection
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from pmam_plugin.errors import InputError, suggestion
from pmam_plugin.files import fingerprint

Part = TypeVar("Part")


class Registry(dict[str, Part]):
    """A dictionary that other packages extend through the entry-point group `pmam_plugin.<group>`."""

    def __init__(self, group: str, **parts: Part) -> None:
        super().__init__(parts)
        self.group = group
        self._own = parts

    def plugin_code(self, *names: str) -> dict[str, str]:
        """For a fingerprint: a digest of the code of each of those parts that is not ours."""
        plugins = [name for name in names if self[name] is not self._own.get(name)]
        return {f"{self.group}.{name}": fingerprint(_source_of(self[name])) for name in plugins}

    def __missing__(self, name: str) -> Part:
        installed = entry_points(group=f"pmam_plugin.{self.group}")
        if name not in installed.names:
            raise InputError(f"'{name}' is not among the {self.group}. {suggestion(name, {*self, *installed.names})}")
        self[name] = installed[name].load()
        return self[name]


def _source_of(part: object) -> list[str]:
    """The text that defines a class, a function or a tuple that holds some. In a notebook, that is its cells."""
    files = set()
    for member in part if isinstance(part, tuple) else [getattr(part, "func", part)]:
        files |= _files_of(inspect.getmodule(member))
        functions = filter(inspect.isfunction, vars(member).values() if inspect.isclass(member) else [member])
        files |= {inspect.getfile(inspect.unwrap(function)) for function in functions}
    for file in files:
        linecache.checkcache(file)
    return sorted("".join(linecache.getlines(file)) for file in files)


def _files_of(module: ModuleType | None, seen: Collection[ModuleType] = ()) -> set[str]:
    """All of its package. For a module in none, itself and those in its folder that it uses."""
    top = module and sys.modules.get(module.__name__.partition(".")[0])
    if folders := getattr(top, "__path__", None):
        return {str(file) for folder in folders for file in Path(folder).rglob("*.py")}
    if not (module and (file := getattr(module, "__file__", None))):
        return set()
    used = {inspect.getmodule(value) for value in vars(module).values()} - {module, *seen}
    beside = [other for other in used if Path(getattr(other, "__file__", None) or "").parent == Path(file).parent]
    return {file}.union(*(_files_of(other, [module, *seen]) for other in beside))
