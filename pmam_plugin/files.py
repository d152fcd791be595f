"""Reading text, and writing so that an interruption leaves the old state or the new one."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pmam_plugin.errors import InputError

MAX_TEXT_BYTES = 256 << 20
RUN_FORMAT = 1
RESULTS = "results.json"
CONFIG = "config.yaml"
MODEL = "model"
TRUNK = "trunk"


def read_text(path: Path) -> str:
    """A UTF-8 file, with or without a byte-order mark."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path}: larger than {MAX_TEXT_BYTES >> 20} MB, the limit for tables and settings.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text. Save it again as UTF-8.") from error


@contextmanager
def describing(path: Path) -> Iterator[None]:
    """Blame one of our JSON files for what goes wrong while it is interpreted."""
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: damaged, or not written by pmam_plugin ({error!r:.300})") from error


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """One of our JSON files, whose `format` this release must know."""
    with describing(path):
        content: dict[str, Any] = json.loads(read_text(path))
        if content["format"] > newest:
            raise InputError(f"{path}: format {content['format']} needs a newer pmam_plugin; this one reads {newest}.")
    return content


def remove(path: Path) -> None:
    """A file or a folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft path. The file or folder written there becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    outdated = draft.with_suffix(".old")
    try:
        yield draft
        if draft.is_dir() and path.is_dir():
            path.rename(outdated)
        draft.replace(path)
    except OSError as error:
        if error.errno and not error.filename:  # a failed write does not say to which file
            error.filename = str(path)
        raise
    finally:
        remove(draft)
        remove(outdated)


def require_empty(folder: Path) -> None:
    """Refuse a folder that holds anything."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: already holds something. Choose a new or empty folder.")


def write_text(path: Path, text: str) -> None:
    """As UTF-8, whole or not at all."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, content: object) -> None:
    """Indented, whole or not at all."""
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


@contextmanager
def locked(lock_file: Path, guarded: Path, patience: float = 0) -> Iterator[None]:
    """Keep other processes out of the `guarded` folder. One that is at work there is waited for that many seconds."""
    try:
        held = FileLock(lock_file).acquire(timeout=patience)
    except Timeout:
        # On a filesystem without flock, the lock outlives a process that was killed.
        raise InputError(
            f"{guarded}: another process is at work here. If none is, delete the lock {lock_file}."
        ) from None
    with held:
        yield


def file_stamp(path: Path, *, strict: bool = False) -> list[int]:
    """A file's size and date, or nothing if it is not there. With `strict`, a copy that kept the date differs too."""
    try:
        status = path.stat()
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns, *([status.st_ctime_ns] if strict else [])]


def fingerprint(*parts: object) -> str:
    """A short digest of values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def content_fingerprint(path: Path) -> str:
    """A digest of a file, or of the files inside a folder."""
    if path.is_dir():
        return fingerprint([content_fingerprint(file) for file in sorted(path.iterdir()) if file.name[0] != "."])
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
