"""`pmam init`: a data file from a folder of recordings and their label files."""

import logging
import os
import re
from collections.abc import Hashable, Sequence
from pathlib import Path

import yaml

from pmam_plugin.audio.decoding import audio_header
from pmam_plugin.audio.finding import AudioFolder
from pmam_plugin.corpus.annotations import Annotations
from pmam_plugin.corpus.labels import ids_of, write_strong, write_weak
from pmam_plugin.corpus.reading import Recording, check_recording
from pmam_plugin.corpus.splitting import assign, related
from pmam_plugin.corpus.summary import sound_digests
from pmam_plugin.corpus.tables import write_table
from pmam_plugin.errors import InputError, some_of
from pmam_plugin.files import replacing, require_empty

log = logging.getLogger(__name__)

SPLIT_OF_PART = {"train": "strong", "validation": "synth_val", "test": "test"}


def initialise(
    folder: Path,
    labels: Sequence[Path],
    out: Path,
    *,
    validation: float = 0.15,
    test: float = 0.15,
    group: str | None = None,
    seed: int = 0,
) -> Path:
    """Write data.yaml and its tables into `out`. Recordings whose paths give `group` the same match stay together."""
    require_empty(out)
    audio = AudioFolder(folder, any_depth=True)
    if not audio.files:
        raise InputError(f"{folder}: is not a folder that holds audio files.")
    names = {path: path.relative_to(folder).as_posix() for path in audio.files}
    ids_of(names.values(), folder)
    annotations = Annotations(audio)
    annotations.read(labels)
    _check(annotations)
    keys = {path: _source_of(name, group) for path, name in names.items()}
    for path, digest in sound_digests(audio.files).items():
        keys[path].append(("sound", digest))
    splits = _split(related(keys), annotations, validation, test, seed)

    block: dict[str, object] = {}
    with replacing(out.resolve()) as draft:
        for split, paths in splits.items():
            table = draft / f"{split}.tsv"
            block |= {f"{split}_folder": os.path.relpath(folder.resolve(), out.resolve()), f"{split}_tsv": table.name}
            if split == "unlabeled":
                write_table(table, ["filename"], [[names[path]] for path in paths])
            elif split == "weak":
                write_weak(table, {names[path]: annotations.tags[path] for path in paths})
            else:
                write_strong(table, {names[path]: sorted(annotations.events[path]) for path in paths}, soft=True)
        content = {"data": block}
        (draft / "data.yaml").write_text(yaml.safe_dump(content, sort_keys=False, allow_unicode=True), encoding="utf-8")
    return out / "data.yaml"


def _source_of(name: str, group: str | None) -> list[Hashable]:
    try:
        match = re.search(group, name) if group else None
    except re.error as error:
        raise InputError(f"--group: '{group}' is not a regular expression ({error}).") from error
    if group and not match:
        raise InputError(f"--group: '{group}' matches nothing in {name}.")
    return [("source", match.groups() or match[0])] if match else []


def _check(annotations: Annotations) -> None:
    missing, found = sorted(annotations.missing), annotations.events.keys() | annotations.tags.keys()
    if len(missing) > len(found):
        raise InputError(f"{annotations.audio.path}: lacks most of the labelled recordings: {some_of(missing)}.")
    if missing:
        log.warning(
            "%d labelled recordings are not in the folder, and are left out: %s.", len(missing), some_of(missing)
        )
    for path, events in annotations.events.items():
        check_recording(Recording("", path, audio_header(path).duration, tuple(events)), annotations.origins.get(path))
        if untimed := annotations.tags.get(path, set()) - {event.label for event in events}:
            raise InputError(f"{path}: has timed labels, and also tags that they lack: {some_of(sorted(untimed))}.")


def _split(
    groups: list[list[Path]], annotations: Annotations, validation: float, test: float, seed: int
) -> dict[str, list[Path]]:
    """Only timed labels can be scored, so only they are held out. Their relatives cannot be trained on."""
    events, tags = annotations.events, annotations.tags
    timed = [group for group in groups if events.keys() & group]
    classes = [{event.label for path in group for event in events.get(path, ())} for group in timed]
    parts = dict(zip((group[0] for group in timed), assign(list(classes), validation, test, seed), strict=True))
    splits: dict[str, list[Path]] = {name: [] for name in ("strong", "weak", "unlabeled", "synth_val", "test")}
    left_out = []
    for group in groups:
        part = parts.get(group[0], "train")
        for path in group:
            if path in events:
                splits[SPLIT_OF_PART[part]].append(path)
            elif part == "train":
                splits["weak" if path in tags else "unlabeled"].append(path)
            else:
                left_out.append(path.name)
    if left_out:
        log.info("Left out, as they share a source with held-out recordings: %s.", some_of(left_out))
    for split, share in (("synth_val", validation), ("test", test)):
        present = {event.label for path in splits[split] for event in events[path]}
        if share and (absent := sorted(set().union(*classes) - present)):
            log.warning("Too few recordings to put every class in %s; it lacks %s.", split, some_of(absent))
    return {name: sorted(paths) for name, paths in splits.items() if paths}
