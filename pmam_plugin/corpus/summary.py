"""What a corpus holds, for people to read."""

from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tqdm import tqdm

from pmam_plugin.audio.decoding import sound_digest
from pmam_plugin.corpus.reading import SPARE_TAIL, Corpus, Recording, load_corpus
from pmam_plugin.errors import some_of


def describe(corpus: Corpus) -> str:
    lines = [f"{'split':<13}{'clips':>7}{'hours':>8}{'events':>8}{'no events':>11}{'missing':>9}"]
    notes = []
    for name, split in corpus.splits.items():
        labels = [len(r.tags or r.events or ()) for r in split.recordings]
        events, empty = ("-", "-") if split.source.labelling == "none" else (sum(labels), labels.count(0))
        hours = sum(recording.duration for recording in split.recordings) / 3600
        lines.append(f"{name:<13}{len(labels):>7}{hours:>8.2f}{events:>8}{empty:>11}{len(split.missing):>9}")
        if split.missing:
            notes.append(f"{name}: left out, as their audio is missing: {some_of(split.missing)}")
        if split.merged_events:
            notes.append(f"{name}: {split.merged_events} events merged into overlapping ones of their class")
        if long := sum(bool(r.tags) and r.duration > corpus.clip_seconds * (1 + SPARE_TAIL) for r in split.recordings):
            notes.append(
                f"{name}: {long} recordings are longer than a clip, and each of their clips gets all their tags"
            )
    classes = f"{len(corpus.classes)} classes: {', '.join(corpus.classes)}" if corpus.classes else "No labels"
    return "\n".join([*lines, classes, *notes])


def describe_classes(corpus: Corpus) -> str:
    """Events, or for weak labels recordings, by class and split."""
    counts = {
        name: Counter(label for r in split.recordings for label in r.tags or [e.label for e in r.events or ()])
        for name, split in corpus.splits.items()
        if split.classes
    }
    width = max(map(len, ("class", *corpus.classes)))
    rows: list[tuple[str, list[Any]]] = [
        ("class", list(counts)),
        *((name, [found[name] for found in counts.values()]) for name in corpus.classes),
    ]
    return "\n".join(f"{name:<{width}}" + "".join(f"{cell:>14}" for cell in cells) for name, cells in rows)


def describe_copies(copies: Mapping[str, Sequence[Recording]]) -> list[str]:
    return [
        f"{name}: {len(found)} clips are shared with a held-out split, and a run leaves them out of {name}: "
        + some_of(recording.path.name for recording in found)
        for name, found in copies.items()
    ]


def sound_digests(paths: Sequence[Path]) -> dict[Path, str]:
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(paths, tqdm(pool.map(sound_digest, paths), "decoding", len(paths), leave=False), strict=True))


def check_corpus(data_file: Path) -> str:
    """Everything that a run checks about its data, with nothing written."""
    corpus = load_corpus(data_file)
    digests = sound_digests([recording.path for split in corpus.splits.values() for recording in split.recordings])
    copies = describe_copies(corpus.copies(digests)) or ["No clip is shared between training, validation and test."]
    return "\n".join([describe(corpus), *copies, *(["", describe_classes(corpus)] if corpus.classes else [])])
