"""What a corpus holds, for people to read."""

from pathlib import Path

from tqdm import tqdm

from pmam_plugin.data.audio import verify_audio
from pmam_plugin.data.corpus import Corpus, load_corpus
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
    return "\n".join([*lines, f"{len(corpus.classes)} classes: {', '.join(corpus.classes)}", *notes])


def check_corpus(data_file: Path) -> str:
    """Everything that a run checks about its data, with nothing written."""
    corpus = load_corpus(data_file)
    paths = [recording.path for split in corpus.splits.values() for recording in split.recordings]
    for path in tqdm(paths, "decoding", leave=False):
        verify_audio(path)
    return describe(corpus)
