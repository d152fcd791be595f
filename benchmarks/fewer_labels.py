"""A corpus in which most of the labelled training recordings have become unlabelled."""

from collections.abc import Sequence
from pathlib import Path

from pmam_plugin.corpus.data_file import DATA_FILE_NAME, DataFile, Source, corpus_folder, write_data_file
from pmam_plugin.corpus.load import Recording, Split, load_corpus
from pmam_plugin.labels.desed import write_strong
from pmam_plugin.labels.tags import write_weak
from pmam_plugin.prepare.split import assign


def with_fewer_labels(data_file: Path, share: float, seed: int, out: Path) -> Path:
    """Keep the labels of that share of each class's recordings, and of at least one. Held-out splits stay whole."""
    if (out / DATA_FILE_NAME).exists():
        return out / DATA_FILE_NAME
    data_file = data_file.resolve()
    corpus = load_corpus(data_file)
    sources = {name: split.source for name, split in corpus.splits.items()}
    unlabelled: list[Recording] = []
    with corpus_folder(out) as draft:
        for name in corpus.with_role("training"):
            split = corpus.splits[name]
            kept = _kept(split, share, seed) if split.classes else []
            unlabelled += [recording for recording in split.recordings if recording not in kept]
            if kept:
                _write_labels(draft / f"{name}.tsv", split, kept)
                sources[name] = Source(split.source.folder, split.source.labelling, Path(f"{name}.tsv"))
        (draft / "unlabeled").mkdir()
        for number, recording in enumerate(unlabelled):
            (draft / "unlabeled" / f"{number}{recording.path.suffix}").symlink_to(recording.path)
        sources["unlabeled"] = Source(Path("unlabeled"), "none")
        write_data_file(draft, sources, DataFile(data_file).options)
    return out / DATA_FILE_NAME


def _kept(split: Split, share: float, seed: int) -> list[Recording]:
    classes = [set(r.tags or [event.label for event in r.events or ()]) for r in split.recordings]
    roles = assign(classes, validation=0, test=1 - share, seed=seed)
    return [recording for recording, role in zip(split.recordings, roles, strict=True) if role == "training"]


def _write_labels(path: Path, split: Split, recordings: Sequence[Recording]) -> None:
    named = {recording.path.relative_to(split.source.folder).as_posix(): recording for recording in recordings}
    if split.source.labelling == "weak":
        write_weak(path, {name: recording.tags or () for name, recording in named.items()})
    else:
        write_strong(path, {name: recording.events or () for name, recording in named.items()})
