"""Applying and reverting the patches. They only add lines, so taking those out again gives the stock file."""

import hashlib
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from pmam_plugin.errors import InputError
from pmam_plugin.files import replacing

PATCHES = Path(__file__).parent / "patches"
PATCH_FILES = {"flag": "0001-pmam-flag.patch", "libraries": "0002-current-libraries.patch"}
COMMIT = "c6bcb45"
RECIPE = "recipes/dcase2024_task4_baseline"
STOCK_DIGESTS = {
    f"{RECIPE}/train_pretrained.py": "4b676fd7dc9d6f72b840fb49dc3e544e9534625784ebe3b175baa1cfcd5cf8fc",
    f"{RECIPE}/local/sed_trainer_pretrained.py": "b8754b064692d6d35021c527c192e70097079f8cbcce40b4f0c91524ba824282",
}


class Insertion(NamedTuple):
    """Lines that a patch adds to a file."""

    patch: str
    file: str
    after_line: int
    text: bytes


def insertions() -> Iterator[Insertion]:
    """Those of every patch."""
    for patch, name in PATCH_FILES.items():
        diff = (PATCHES / name).read_text(encoding="utf-8")
        for file, line, added in re.findall(r"^\+\+\+ b/(.+)\n@@ -(\d+),0 .*\n((?:\+.*\n)+)", diff, re.MULTILINE):
            yield Insertion(patch, file, int(line), re.sub(r"(?m)^\+", "", added).encode())


def patch_checkout(checkout: Path, patches: Collection[str] = tuple(PATCH_FILES), *, revert: bool = False) -> list[str]:
    """Returns the files that changed. Nothing is written unless every file is known."""
    if unknown := sorted(set(patches) - PATCH_FILES.keys()):
        raise InputError(f"There is no patch '{unknown[0]}'. Choose from: {', '.join(PATCH_FILES)}.")
    contents = {file: _patched(checkout / file, file, patches, revert) for file in STOCK_DIGESTS}
    changed = [file for file, content in contents.items() if content != (checkout / file).read_bytes()]
    for file in changed:
        with replacing(checkout / file) as draft:
            draft.write_bytes(contents[file])
            shutil.copymode(checkout / file, draft)
    return changed


def _patched(path: Path, file: str, patches: Collection[str], revert: bool) -> bytes:
    if not path.is_file():
        raise InputError(f"{path}: not found. Give the top folder of a DESED_task checkout.")
    original = path.read_bytes()
    stock = original.replace(b"\r\n", b"\n")
    wanted = []
    for insertion in (insertion for insertion in insertions() if insertion.file == file):
        is_wanted = not revert if insertion.patch in patches else insertion.text in stock
        if is_wanted:
            wanted.append(insertion)
        stock = stock.replace(insertion.text, b"", 1)
    if hashlib.sha256(stock).hexdigest() != STOCK_DIGESTS[file]:
        raise InputError(f"{path}: edited, or not from DESED_task at {COMMIT}. Nothing was changed.")
    lines = stock.splitlines(keepends=True)
    for insertion in sorted(wanted, key=lambda insertion: -insertion.after_line):
        lines.insert(insertion.after_line, insertion.text)
    return b"".join(lines).replace(b"\n", b"\r\n") if b"\r\n" in original else b"".join(lines)
