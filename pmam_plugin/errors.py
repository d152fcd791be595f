"""The errors that users see as one message, and help with wording them."""

import difflib
from collections.abc import Iterable


class PmamError(Exception):
    """A fault with a known cause. The command line prints it without a traceback."""


class InputError(PmamError):
    """A file or a setting is wrong."""


class TrainingError(PmamError):
    """Training cannot usefully go on."""


def some_of(names: Iterable[object], limit: int = 5) -> str:
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def suggestion(word: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {some_of(choices, 30)}."
