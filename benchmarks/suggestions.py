"""Event mAP after labelling what `pmam suggest` picks, against random choice. True labels stand in for the person.

The corpus's `strong` split is the audio to choose from. A first round labels half of `--minutes` with no detector. A
second labels the other half, with the first one's detector. Random choice also gets twice the minutes.
"""

import argparse
import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from accuracy import mean_and_spread

from pmam_plugin import pipeline
from pmam_plugin.config import load_config
from pmam_plugin.corpus.corpus import Corpus
from pmam_plugin.corpus.data_file import DataOptions, Source, write_data_file
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.files import write_json
from pmam_plugin.kernels.allocator import reuse_freed_memory
from pmam_plugin.labelling.existing_labels import ExistingLabels
from pmam_plugin.labelling.features import FeatureExtractor, SegmentFeatures, pool_of
from pmam_plugin.labelling.segments import excerpts_of
from pmam_plugin.labelling.strategies import Strategy, choose
from pmam_plugin.labelling.suggest import STRETCH_SECONDS, WITH_A_DETECTOR
from pmam_plugin.labels.desed import write_timed
from pmam_plugin.labels.events import Event, TimedLabels, gaps

# A short training, as there are seven for each seed.
SETTINGS = ("report=false", "finetune.self_training=false", "finetune.full.steps_per_epoch=100")
SHORTEST_PIECE = 0.01  # seconds of an event that someone would still mark at the edge of a stretch
ALONE: tuple[Strategy, ...] = ("doubtful", "unfamiliar")
Stretch = tuple[Path, float, float]


@dataclass
class Trial:
    """One seed on one corpus. Every training is in one run's folder, and so shares one pretraining."""

    corpus: Corpus
    out: Path
    seed: int
    overrides: Sequence[str]

    def stretches(self) -> list[Stretch]:
        """All that there are to choose from."""
        recordings = self.corpus.splits["strong"].recordings
        excerpts = [excerpt for r in recordings for excerpt in excerpts_of(r.path, [(0, r.duration)], STRETCH_SECONDS)]
        return [(excerpt.path, *stretch) for excerpt in excerpts for stretch in excerpt.segments]

    def labels(self, chosen: Sequence[Stretch]) -> dict[Path, TimedLabels]:
        """What someone would mark in those stretches."""
        events = {recording.path: recording.events or () for recording in self.corpus.splits["strong"].recordings}
        labels: dict[Path, TimedLabels] = defaultdict(TimedLabels)
        for path, onset, offset in chosen:
            pieces = [Event(max(e.onset, onset), min(e.offset, offset), e.label) for e in events[path]]
            marked = [piece for piece in pieces if piece.offset - piece.onset >= SHORTEST_PIECE]
            labels[path].extend(TimedLabels(marked, annotated=[(onset, offset)]))
        return dict(labels)

    def train(self, chosen: Sequence[Stretch]) -> float:
        """The test's event mAP over all of the corpus's classes. One that was never found scores 0."""
        labels = self.labels(chosen)
        found = sorted({event.label for one in labels.values() for event in one.events})
        strong = self.corpus.splits["strong"]
        tables = {
            "strong": labels if found else {},
            "unlabeled": {r.path: TimedLabels() for r in strong.recordings if not (found and r.path in labels)},
        }
        sources = {name: self.corpus.splits[name].source for name in ("synth_val", "test") if found}
        for name, listed in tables.items():
            if listed:
                table = self.out / f"{name}.tsv"
                write_timed(table, {path.relative_to(strong.source.folder).as_posix(): listed[path] for path in listed})
                sources[name] = Source(strong.source.folder, "strong", table)
        data = write_data_file(self.out, sources, DataOptions(only_classes=found))
        config = load_config("small", [f"seed={self.seed}", *SETTINGS, *self.overrides])
        results = pipeline.run(config, data, self.out / "run")
        if not found:
            return 0
        return results["test"][results["default_method"]]["event_map"] * len(found) / len(self.corpus.classes)

    def suggest(
        self, labelled: Sequence[Stretch], seconds: float, strategies: Sequence[Sequence[Strategy]]
    ) -> list[list[Stretch]]:
        """For each list of strategies, `labelled` and what they add with the model that was trained last."""
        extractor = FeatureExtractor.load(self.out / "run", "cpu")
        existing = ExistingLabels(training=self.labels(labelled))
        excerpts = []
        for recording in self.corpus.splits["strong"].recordings:
            annotated = existing.training.get(recording.path, TimedLabels()).annotated
            excerpts += excerpts_of(recording.path, gaps(annotated, recording.duration), STRETCH_SECONDS)
        candidates = extractor.extract(excerpts, "searching")
        examples = extractor.extract(
            [p for path, *span in labelled for p in excerpts_of(path, [span], np.inf)], "labelled"
        )
        pool = pool_of(candidates, examples, existing, extractor.classes, self.seed)
        picks = [choose(pool, seconds, some if extractor.detector else ["coverage"]) for some in strategies]
        return [[*labelled, *(_stretch(candidates[pick.number]) for pick in chosen)] for chosen in picks]

    def figures(self, minutes: float) -> dict[str, float]:
        """Event mAP by the row's name."""
        seconds = minutes * 60
        self.train([])
        (covering,) = self.suggest([], seconds, [["coverage"]])
        first = _within(covering, seconds / 2)
        figures = {f"coverage | {minutes / 2:g}": self.train(first)}
        second = self.suggest(first, seconds / 2, [WITH_A_DETECTOR, *([strategy] for strategy in ALONE)])
        for name, chosen in zip(["coverage", "pmam suggest", *ALONE], [covering, *second], strict=True):
            figures[f"{name} | {minutes:g}"] = self.train(chosen)
        everything = self.stretches()
        shuffled = [everything[number] for number in np.random.default_rng(self.seed).permutation(len(everything))]
        for budget in (minutes, 2 * minutes):
            figures[f"random | {budget:g}"] = self.train(_within(shuffled, budget * 60))
        return figures


def _within(stretches: list[Stretch], seconds: float) -> list[Stretch]:
    ends = np.cumsum([offset - onset for _, onset, offset in stretches])
    return stretches[: ends.searchsorted(seconds, "right")]


def _stretch(heard: SegmentFeatures) -> Stretch:
    return heard.path, heard.onset, heard.offset


def main() -> None:
    """Run the seeds that are not done yet, and print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a data file with strong, synth_val and test")
    parser.add_argument("out", type=Path, help="a folder to continue in")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_intermixed_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pmam_plugin").setLevel(logging.INFO)
    reuse_freed_memory()  # as the `pmam` command does
    corpus = load_corpus(arguments.data.resolve(), only=["strong", "synth_val", "test"])
    by_seed = []
    for seed in arguments.seeds:
        out = arguments.out.resolve() / f"seed-{seed}"
        if not (out / "figures.json").exists():
            write_json(out / "figures.json", Trial(corpus, out, seed, arguments.overrides).figures(arguments.minutes))
        by_seed.append(json.loads((out / "figures.json").read_text()))
    print("| Strategy | Minutes | Event mAP |\n|---|---|---|")
    for row in by_seed[0]:
        print(f"| {row} | {mean_and_spread([figures[row] for figures in by_seed])} |")


if __name__ == "__main__":
    main()
