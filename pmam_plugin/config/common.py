"""What all settings have in common, and their dotted keys."""

from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

Share = Annotated[float, Field(ge=0, le=1)]
Tree = dict[str, Any]


class Settings(BaseModel):
    """A group of settings. The docstring under each field is its description."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    def value_at(self, key: str, default: object = None) -> Any:
        """The plain value under a dotted key, or `default` if there is none."""
        value: Any = self.model_dump()
        for name in key.split("."):
            if not isinstance(value, dict) or name not in value:
                return default
            value = value[name]
        return value


def flattened(tree: Mapping[str, Any], whole: Collection[str] = (), prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key with its value. Empty mappings, and those named in `whole`, count as values."""
    for name, value in tree.items():
        if value and isinstance(value, dict) and name not in whole:
            yield from flattened(value, whole, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
