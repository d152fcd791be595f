"""A setting that the data has decided, with its reason."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pmam_plugin.config import Config


class Choice(NamedTuple):
    """A setting, and why it has its value."""

    setting: str
    value: Any
    reason: str


def unless_given(config: Config, choice: Choice) -> Choice:
    """The choice, or the user's own value in its place."""
    if not config.is_given_by_hand(choice.setting):
        return choice
    return Choice(choice.setting, config.value_at(choice.setting, choice.value), "given by hand")


def describe_choices(choices: Sequence[Choice]) -> str:
    """One line for each, as the setting would be given by hand."""
    lines = ["Chosen from the data:"]
    for setting, value, reason in choices:
        is_brief = isinstance(value, int | float | list)
        lines.append(f"  {setting}={value}: {reason}" if is_brief else f"  {setting}: {reason}")
    return "\n".join(lines)
