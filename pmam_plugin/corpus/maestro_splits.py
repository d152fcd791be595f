"""The step that joins MAESTRO Real to the rest of a corpus, as the DCASE 2024 baseline does."""

import logging
from collections.abc import Collection
from dataclasses import replace

from pmam_plugin.corpus import maestro
from pmam_plugin.corpus.contents import Corpus, Recording, Split

log = logging.getLogger(__name__)


def with_maestro(corpus: Corpus, *, is_whole: bool) -> Corpus:
    """Add MAESTRO's classes and its validation split. A corpus that has nothing of it is returned as it is.

    Args:
        corpus: As it was read.
        is_whole: Whether all of the data file's splits were read, as for training.
    """
    splits = dict(corpus.splits)
    classes = list(corpus.classes)
    if not set(maestro.CLASSES) <= set(classes) and not any(split.is_maestro for split in splits.values()):
        return corpus
    if "maestro" in splits:
        classes += [name for name in maestro.CLASSES if name not in classes]
        splits |= _training_and_validation(splits["maestro"], classes)
    elif is_whole and not set(maestro.SCORED_CLASSES) <= set(classes):
        log.warning("real_maestro_val is not used, as the model is not trained on MAESTRO's classes.")
        del splits["maestro_test"]
    elsewhere = {label for split in splits.values() if not split.is_maestro for label in split.classes}
    maestro_only = frozenset(maestro.CLASSES).intersection(classes) - elsewhere
    return replace(corpus, classes=tuple(classes), splits=splits, maestro_only=maestro_only)


def _training_and_validation(split: Split, classes: Collection[str]) -> dict[str, Split]:
    held_out = maestro.held_out_recordings(chunk.id for chunk in split.recordings)
    training, validation = [], []
    for chunk in split.recordings:
        if maestro.locate_chunk(chunk.id).recording in held_out:
            validation.append(chunk)
        else:
            training.append(_with_aliases(chunk, classes))
    parts = {"maestro": replace(split, recordings=tuple(training), listed=split.listed - len(validation))}
    if validation:
        parts["maestro_val"] = Split("maestro_val", split.source, tuple(validation), len(validation))
    return parts


def _with_aliases(chunk: Recording, classes: Collection[str]) -> Recording:
    """In training, an event also counts as the DESED class that it is a kind of."""
    events = chunk.events or ()
    aliased = [
        event._replace(label=maestro.ALIASES[event.label])
        for event in events
        if maestro.ALIASES.get(event.label) in classes
    ]
    return replace(chunk, events=(*events, *aliased))
