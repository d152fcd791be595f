"""Putting files into a folder in which people also edit them."""

import logging
import uuid
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from pmam_plugin.files import content_fingerprint, fingerprint

log = logging.getLogger(__name__)

UPDATED = "updated"


class Outputs:
    """Replaces a file only if it is as we wrote it. Files are named by their paths in `folder`.

    Args:
        folder: Of the outputs.
        records: A hidden folder, which gets a digest of every file that is written.
    """

    def __init__(self, folder: Path, records: Path) -> None:
        self._folder = folder
        self._records = records
        self._own_record = records / f"{uuid.uuid4().hex}.written"
        self._draft = self._own_record.with_suffix(".draft")

    def write(self, name: str, writer: Callable[..., None], *content: object) -> None:
        """Call `writer(path, *content)`, and `place` the file."""
        writer(self._draft, *content)
        self.place(name, self._draft)

    def adopt(self, name: str, writer: Callable[..., None], *content: object) -> None:
        """Take a file for ours if it is what `writer(path, *content)` gives."""
        writer(self._draft, *content)
        self._record(name, self._draft)
        self._draft.unlink()

    def place(self, name: str, finished: Path) -> None:
        """Move a file to `name`, or to `updated/name` if a person has changed the one that is there."""
        self._record(name, finished)
        target = self._folder / name
        if self._is_changed(name):
            log.warning("%s: has been changed, so it stays as it is. Ours is in %s.", target, self._folder / UPDATED)
            self.place(f"{UPDATED}/{name}", finished)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            finished.replace(target)

    def rename(self, old: str, new: str) -> None:
        """A file that a person has changed is renamed too, if the new name is free."""
        source, target = self._folder / old, self._folder / new
        if source.exists() and not self._is_changed(old):
            self.place(new, source)
        elif source.exists() and not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)

    def remove(self, name: str) -> None:
        """Unless a person has changed it."""
        if not self._is_changed(name):
            (self._folder / name).unlink(missing_ok=True)

    def _is_changed(self, name: str) -> bool:
        path = self._folder / name
        return path.exists() and fingerprint(name, content_fingerprint(path)) not in self._digests

    def _record(self, name: str, path: Path) -> None:
        """Before the file is in place, so that a kill cannot leave one of ours that looks like a person's."""
        digest = fingerprint(name, content_fingerprint(path))
        self._digests.add(digest)
        with self._own_record.open("a", encoding="ascii") as file:
            file.write(digest + "\n")

    @cached_property
    def _digests(self) -> set[str]:
        return {digest for file in self._records.glob("*.written") for digest in file.read_text("ascii").split()}

    def reread(self) -> None:
        """Learn what other processes have written meanwhile."""
        vars(self).pop("_digests", None)
