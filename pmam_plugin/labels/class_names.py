"""From the words in label files to classes."""

import enum
import logging
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from pmam_plugin.audio.finding import folded
from pmam_plugin.errors import Faults, InputError, some_of, suggestion

log = logging.getLogger(__name__)

MAX_CLASSES = 2000
RESERVED_NAMES = {"onset", "offset", "macro_average", "micro_average"}  # score files and sed_scores_eval use them


class Mark(enum.Enum):
    """What a label means when it is not a class."""

    UNKNOWN = "Unknown"
    """A sound that nobody identified, so it could be of any class."""
    ANNOTATED = "Annotated"
    """A stretch that was gone through. If a recording has any, the rest of it was not."""
    UNWANTED = "Unwanted"
    """A sound of a class that is not wanted, so it is background."""

    def __str__(self) -> str:
        return self.value


class AnnotatedFor(NamedTuple):
    """What a label such as `Annotated: Wren` means: this was gone through for that class alone."""

    label: str

    def __str__(self) -> str:
        return f"{Mark.ANNOTATED.value}: {self.label}"


Meaning = str | Mark | AnnotatedFor
"""A class, or what else a label marks."""

_MARKS = {folded(mark.value): mark for mark in (Mark.UNKNOWN, Mark.ANNOTATED)}


def _tidied(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())


def class_key(classes: Collection[str]) -> Callable[[str], str]:
    """What to match names with those classes by. It ignores letter case, unless that is what tells some apart."""
    return _tidied if len(set(map(folded, classes))) < len(set(classes)) else folded


class ClassNames:
    """Gives each class one spelling, whatever its letter case. Once closed, it refuses new classes.

    Args:
        known: The only classes that labels may have. By default they are collected from the labels.
        wanted: If given, the labels of all other classes are background.
        merged: For each class that is made of several labels, those labels.
        keep_case: Whether labels that differ only in letter case are different classes, as they are if `known` has any.
    """

    def __init__(
        self,
        known: Iterable[str] | None = None,
        *,
        wanted: Sequence[str] = (),
        merged: Mapping[str, Sequence[str]] | None = None,
        keep_case: bool = False,
    ) -> None:
        self.closed = known is not None
        known = list(known or ())
        self._key = _tidied if keep_case else class_key(known)
        self.spellings = {self._key(name): name for name in known}
        self._wanted = {self._key(name): name for name in wanted}
        self._merges = [(label, name) for name, labels in (merged or {}).items() for label in labels]
        self._merged_into: dict[str, str] = {}
        for label, name in self._merges:
            if self._merged_into.setdefault(self._key(label), name) != name:
                raise InputError(
                    f"'{label}' cannot be merged into both '{self._merged_into[self._key(label)]}' and '{name}'."
                )
        self._meanings: dict[str, Meaning] = {}
        self._other_cases: dict[str, str] = {}
        self._refusals: dict[str, str] = {}

    @classmethod
    def starting_with(cls, classes: Collection[str], origin: object) -> "ClassNames":
        """Spelled as those classes are, and open to more."""
        names = cls(keep_case=class_key(classes) is _tidied)
        for name in classes:
            names.resolve(name, origin)
        return names

    def close(self) -> None:
        """Refuse new classes from now on."""
        self.closed = True

    def known_as(self, name: str) -> str | None:
        """A class's spelling, if there is such a class."""
        return self.spellings.get(self._key(name))

    def class_of(self, label: str) -> str | None:
        """The class that a label would stand for, if there is such a class."""
        return self.known_as(self._merged_into.get(self._key(label), label))

    def recognises(self, label: str) -> bool:
        """Whether the label is a class, or was named as one that is wanted or to be merged."""
        return label in self._meanings or any(
            self._key(label) in names for names in (self.spellings, self._wanted, self._merged_into)
        )

    def meaning(self, label: str, origin: object) -> Meaning:
        """The class that a label stands for, or what else it marks. `origin` is blamed for a bad one."""
        if label not in self._meanings:
            name = self._merged_into.get(self._key(label), label)
            mark, _, rest = name.partition(":")
            if _MARKS.get(folded(mark)) is Mark.ANNOTATED and rest.strip() and self.known_as(name) is None:
                # For a class that is not wanted it still says that the others were not looked for.
                meant = self.meaning(rest.strip(), origin)
                self._meanings[label] = AnnotatedFor(meant if isinstance(meant, str) else rest.strip())
            elif folded(name) in _MARKS and self.known_as(name) is None:
                self._meanings[label] = _MARKS[folded(name)]
            elif self._wanted and self._key(name) not in self._wanted:
                self._meanings[label] = Mark.UNWANTED
            else:
                self._meanings[label] = self.resolve(name, origin)
        return self._meanings[label]

    def resolve(self, name: str, origin: object) -> str:
        """A class's one spelling. A new class is checked and added."""
        name = _tidied(name)
        if any(unicodedata.category(letter) == "Cc" for letter in name):
            raise InputError(f"{origin}: the class {name!r} holds a control character.")
        if folded(name) in RESERVED_NAMES:
            raise InputError(f"{origin}: a class cannot be called '{name}'.")
        if "\\" in name:
            raise InputError(f"{origin}: the class '{name}' has a backslash, which sed_scores_eval cannot take.")
        if self.closed and self.known_as(name) is None:
            raise InputError(self._refusal(name, origin))
        if len(self.spellings) >= MAX_CLASSES and self.known_as(name) is None:
            raise InputError(f"{origin}: '{name}' is one class more than the limit of {MAX_CLASSES}.")
        spelling = self.spellings.setdefault(self._key(name), name)
        if name != spelling:
            self._other_cases[name] = spelling
        return spelling

    def report_merged_cases(self, origin: object, option: str) -> None:
        """Warn of the labels that were taken for a class in another letter case. `option` keeps them apart."""
        if self._other_cases:
            pairs = some_of(f"'{name}' as '{spelling}'" for name, spelling in self._other_cases.items())
            log.warning("%s: letter case is ignored, so we read %s. To keep them apart, use %s.", origin, pairs, option)

    def _refusal(self, name: str, origin: object) -> str:
        """The same for all of a class's rows, so that it is reported once."""
        if name not in self._refusals:
            self._refusals[name] = f"{origin}: unknown class '{name}'. {suggestion(name, self.spellings.values())}"
        return self._refusals[name]

    def check_choices(self, origin: object) -> None:
        """After all labels are read: refuse a wanted or merged name that none of them has, as it may be mistyped."""
        labels = {self._key(label): label for label in self._meanings}
        classes = {self._merged_into.get(key, label) for key, label in labels.items() if folded(key) not in _MARKS}
        faults = Faults()
        for label, name in self._merges:
            if self._key(label) not in labels:
                hint = suggestion(label, labels.values())
                faults.add(InputError(f"{origin}: there is no label '{label}' to merge into '{name}'. {hint}"))
        for name in self._wanted.values():
            if self.known_as(name) is None:
                faults.add(InputError(f"{origin}: no label has the wanted class '{name}'. {suggestion(name, classes)}"))
        faults.raise_any()
