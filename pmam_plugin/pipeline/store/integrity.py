"""Noticing that what a stage stored has been damaged since."""

import json
import zipfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from pmam_plugin.files import content_fingerprint


def file_digests(folder: Path, but: Collection[str] = ()) -> dict[str, str]:
    """Of every file at any depth, by its path from `folder`, but for those named in `but`."""
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name not in but)
    return {file.relative_to(folder).as_posix(): content_fingerprint(file) for file in files}


def damaged_files(folder: Path, digests: Mapping[str, str] | None = None) -> list[str]:
    """Those that are gone or differ from their `digests`. With no digests, those that do not open."""
    if digests is None:
        return [file.relative_to(folder).as_posix() for file in sorted(folder.rglob("*")) if not _opens(file)]
    return [
        name
        for name, digest in digests.items()
        if not (folder / name).is_file() or content_fingerprint(folder / name) != digest
    ]


def _opens(file: Path) -> bool:
    try:
        match file.suffix:
            case ".ckpt":  # a zip file, with a checksum for each tensor
                with zipfile.ZipFile(file) as archive:
                    return archive.testzip() is None
            case ".safetensors":
                safe_open(file, "np")
            case ".npy":
                np.load(file, mmap_mode="r")
            case ".json":
                json.loads(file.read_bytes())
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, SafetensorError):
        return False
    return True
