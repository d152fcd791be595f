"""The errors that users see as one message, and help with wording them."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

MAX_FAULTS_SHOWN = 200


class PmamError(Exception):
    """A fault with a known cause. The command line prints it without a traceback."""


class InputError(PmamError):
    """A file or a setting is wrong."""


class TrainingError(PmamError):
    """Training cannot usefully go on."""


class SeveralFaultsError(InputError):
    """Everything that one pass over the input found wrong."""

    def __init__(self, *messages: str) -> None:
        super().__init__(*messages)
        self.messages = messages

    def __str__(self) -> str:
        lines = [f"{len(self.messages)} faults:", *self.messages[:MAX_FAULTS_SHOWN]]
        if len(self.messages) > MAX_FAULTS_SHOWN:
            lines.append(f"and {len(self.messages) - MAX_FAULTS_SHOWN} more.")
        return "\n  ".join(lines)


class Faults:
    """Gathers `InputError`s, so that users can mend all their files and rows before they try again."""

    def __init__(self) -> None:
        self._messages: dict[str, None] = {}  # in order, and each once

    def __bool__(self) -> bool:
        return bool(self._messages)

    def add(self, error: InputError) -> None:
        """Note a fault."""
        messages = error.messages if isinstance(error, SeveralFaultsError) else [str(error)]
        self._messages.update(dict.fromkeys(messages))

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Note the `InputError` that ends the block, and go on after it."""
        try:
            yield
        except InputError as error:
            self.add(error)

    def raise_any(self) -> None:
        """Raise one error that names every fault, if there are any."""
        if len(self._messages) > 1:
            raise SeveralFaultsError(*self._messages)
        if self._messages:
            raise InputError(*self._messages)


def some_of(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence with the known word that is closest to a mistyped one, or with the choices."""
    choices = sorted(known)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {some_of(choices, 30)}."
