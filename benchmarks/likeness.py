"""The recall of `pmam suggest --like` from one example and from five, beside spectrogram cross-correlation.

An example is a labelled event, cut from a recording that is not searched. Each method picks as many stretches as hold
the class, so its recall equals its precision. A stretch holds an event if they share half of the shorter one.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import pandas as pd
import soundfile
import soxr
import torch
from scipy.ndimage import uniform_filter1d

from pmam_plugin.audio.decoding import audio_header, read_stretch, stream_audio
from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.labelling.examples import Example, read_examples
from pmam_plugin.labelling.features import FeatureExtractor
from pmam_plugin.labelling.segments import Excerpt, excerpts_of
from pmam_plugin.labelling.suggest import STRETCH_SECONDS
from pmam_plugin.labels.events import Event, Stretch
from pmam_plugin.models.backbones.efficientnet import BandMel
from pmam_plugin.models.front_ends import Band

EXAMPLES, FEW, DRAWS = 10, 5, 20  # of each class; in one search; searches with that few
BANDS = 64
Labels = Mapping[Path, Sequence[Event]]


class Task(NamedTuple):
    """The recordings that give the examples, those that are searched, and the longest stretch."""

    sources: Labels
    searched: Labels
    seconds: float
    band: Band  # where the sounds lie, which only cross-correlation is told


def birds(data: Path, split: str) -> Iterator[Task]:
    """Examples from the training recordings, to search that split."""
    splits = load_corpus(data, only=["strong", split]).splits
    sources, searched = ({r.path: r.events or () for r in splits[name].recordings} for name in ("strong", split))
    yield Task(sources, searched, STRETCH_SECONDS, Band(1000, 12_000))


def meerkat(folder: Path) -> Iterator[Task]:
    """Files whose names begin alike give the examples in turn. Stretches are short, as the calls are dense."""
    labels = {
        folder / "audio" / name: [Event(row.onset, row.offset, row.event_label) for row in rows.itertuples()]
        for name, rows in pd.read_csv(folder / "labels.csv").groupby("filename")
    }
    for prefix in sorted({path.name.split("_")[0] for path in labels}):
        sources = {path: events for path, events in labels.items() if path.name.startswith(prefix)}
        yield Task(sources, {path: labels[path] for path in labels if path not in sources}, 0.5, Band(100, 8000))


def cut_examples(task: Task, rng: np.random.Generator) -> tuple[list[Example], np.ndarray]:
    """Random events of each class, read from files as a user's are, and their classes."""
    by_class = defaultdict(list)
    for path, events in task.sources.items():
        for event in events:
            if event.offset - event.onset <= task.seconds:
                by_class[event.label].append((path, event))
    drawn = [some[number] for some in by_class.values() for number in rng.permutation(len(some))[:EXAMPLES]]
    with tempfile.TemporaryDirectory() as folder:
        for number, (path, event) in enumerate(drawn):
            samples = read_stretch(path, event.onset, event.offset)
            soundfile.write(Path(folder, f"{number:04}.wav"), samples, audio_header(path).sample_rate, "FLOAT")
        return read_examples(Path(folder), task.seconds, None), np.array([event.label for _, event in drawn])


def cross_correlation(excerpts: Sequence[Excerpt], examples: Sequence[Example], band: Band) -> np.ndarray:
    """`[stretches,examples]`: the highest Pearson correlation of log-mel spectrograms, centred in the stretch."""
    rate = 2 * int(band.highest)
    grid = FrameGrid(rate, rate // 100, 1)
    front_end = BandMel(rate, grid.hop, 512, BANDS, band)

    def spectrogram(audio: np.ndarray) -> np.ndarray:
        audio = np.pad(audio, (0, max(512 - len(audio), 0)), "wrap")
        return front_end(torch.from_numpy(audio)[None])[0].numpy()

    mels = {one.path: spectrogram(np.concatenate(list(stream_audio(one.path, rate)))) for one in excerpts}
    starts = dict(zip(mels, np.cumsum([0, *map(len, mels.values())]), strict=False))
    bounds = [starts[one.path] + np.array(grid.span(*span)) for one in excerpts for span in one.segments]
    joined = np.concatenate(list(mels.values()))
    columns = []
    for example in examples:
        template = spectrogram(soxr.resample(example.samples, example.sample_rate, rate))
        curve = sliding_correlation(joined, template)
        columns.append([curve[first:stop].max() for first, stop in bounds])
    return np.transpose(columns)


def sliding_correlation(mel: np.ndarray, template: np.ndarray) -> np.ndarray:
    """For each frame of `mel[T,bands]`, the Pearson correlation of `template[n,bands]` with the n frames around it."""
    length = len(template)
    padded = np.pad(mel, ((length // 2, length), (0, 0)))
    rows = (template - template.mean()) @ padded.T
    covariance = sum(row[shift : shift + len(mel)] for shift, row in enumerate(rows)) / template.size
    mean, square = (uniform_filter1d(x.mean(1).astype(float), length, mode="constant") for x in (mel, mel**2))
    return covariance / (template.std() * np.sqrt(np.maximum(square - mean**2, 0)) + 1e-12)


def holds(span: Stretch, event: Event) -> bool:
    """Whether they share half of the shorter one."""
    shared = min(span[1], event.offset) - max(span[0], event.onset)
    return shared >= min(span[1] - span[0], event.offset - event.onset) / 2


def recall(likeness: np.ndarray, truth: np.ndarray) -> float:
    """From `likeness[stretches,examples]`, where a stretch's nearest example counts."""
    return truth[np.argsort(-likeness.max(1))[: truth.sum()]].mean()


def recalls(task: Task, runs: Sequence[Path]) -> Iterator[tuple[str, float, float]]:
    """For each class and method, the method's name and its mean recall from one example and from a few."""
    rng = np.random.default_rng(0)
    examples, classes = cut_examples(task, rng)
    excerpts = [
        x for path in task.searched for x in excerpts_of(path, [(0, audio_header(path).duration)], task.seconds)
    ]
    methods = {"Spectrogram cross-correlation": cross_correlation(excerpts, examples, task.band)}
    for run in runs:
        segments = FeatureExtractor.load(run, "cpu").seeking(examples).extract(excerpts, "searching")
        methods[f"--like with {run.name}"] = np.stack([one.likeness for one in segments])
    stretches = [(span, task.searched[one.path]) for one in excerpts for span in one.segments]
    for name in np.unique(classes):
        truth = np.array([any(e.label == name and holds(span, e) for e in events) for span, events in stretches])
        own = np.flatnonzero(classes == name)
        draws = [rng.choice(own, FEW, replace=False) for _ in range(DRAWS)]
        yield "Random choice", truth.mean(), truth.mean()
        for method, likeness in methods.items():
            from_one = fmean([recall(likeness[:, [column]], truth) for column in own])
            yield method, from_one, fmean([recall(likeness[:, columns], truth) for columns in draws])


def main() -> None:
    """Print a table for each corpus."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("birds", type=Path, help="the birds' data file, from corpora.py")
    parser.add_argument("meerkat", type=Path, help="the meerkat's folder, likewise")
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--split", default="test", help="of the birds, to search")
    arguments = parser.parse_args()
    corpora = {"Birds": birds(arguments.birds, arguments.split), "Meerkat": meerkat(arguments.meerkat)}
    for corpus, tasks in corpora.items():
        rows = [row for task in tasks for row in recalls(task, arguments.runs)]
        table = pd.DataFrame(rows, columns=[corpus, "One example", "Five"])
        print(table.groupby(corpus, sort=False).mean().round(3), end="\n\n")


if __name__ == "__main__":
    main()
