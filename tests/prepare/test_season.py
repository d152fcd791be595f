"""Random seasons of a project, against a plain record of what was done."""

import csv
import itertools
import random
import shutil

import numpy as np
import pytest
import soundfile

from pmam_plugin.audio.finding import Input
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.corpus.splits import kind_of
from pmam_plugin.labelling.output import Suggestion, write_suggestions
from pmam_plugin.labels.events import Event
from pmam_plugin.prediction import predict
from pmam_plugin.prepare.init import initialise

RATE = 4000
SITES = ("north", "south", "north/may")
STEMS = ("0600", "0700", "0800")  # few, so that names are shared and used again


def number_of(path):
    """A recording's first sample says which it is, so that the test does not lean on its identity."""
    return int(soundfile.read(path, 1, dtype="int16")[0][0])


class Season:
    def __init__(self, root, seed, detector):
        self.root, self.random, self.detector = root, random.Random(seed), detector
        self.numbers = itertools.count(1)
        self.roles, self.events, self.predicted = {}, {}, set()
        self.archive = {}  # the sound of each recording

    @property
    def audio(self):
        return self.root / "audio"

    def files(self):
        return sorted(path for path in self.audio.rglob("*") if path.is_file())

    def free_path(self, suffix):
        taken = {path.with_suffix("") for path in self.files()}
        free = [path for site in SITES for stem in STEMS if (path := self.audio / site / stem) not in taken]
        path = self.random.choice(free or [self.audio / f"extra{next(self.numbers)}"]).with_suffix(suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def add(self):
        number = next(self.numbers)
        self.archive[number] = np.random.default_rng(number).integers(-3000, 3000, 2 * RATE, np.int16)
        self.archive[number][0] = number
        soundfile.write(self.free_path(".wav"), self.archive[number], RATE)

    def restore(self):
        soundfile.write(self.free_path(".wav"), self.archive[self.random.choice(sorted(self.archive))], RATE)

    def move(self):
        path = self.random.choice(self.files())
        path.rename(self.free_path(path.suffix))

    def copy(self):
        path = self.random.choice(self.files())
        self.random.choice([shutil.copy, lambda old, new: new.hardlink_to(old)])(path, self.free_path(path.suffix))

    def convert(self):
        path = self.random.choice(self.files())
        if path.suffix == ".wav":
            soundfile.write(path.with_suffix(".flac"), self.archive[number_of(path)], RATE)
            path.unlink()

    def delete(self):
        if len(self.files()) > 3:
            self.random.choice(self.files()).unlink()

    def move_the_project(self):
        self.root = self.root.rename(self.root.with_name(f"project{next(self.numbers)}"))

    def label(self):
        """Each event's onset says whose it is. A round may be checked long after it was suggested."""
        unlabelled = [path for path in self.files() if number_of(path) not in self.events]
        if not unlabelled:
            return
        path = self.random.choice(unlabelled)
        number, name = number_of(path), path.relative_to(self.audio).as_posix()
        event = self.events[number] = Event(number / 100, 1.5, "Wren")
        source = self.root / f"labels{next(self.numbers)}"
        kind = self.random.choice(["table", "audacity", "round"])
        if kind == "round":
            suggestion = Suggestion(Input(path, name, name.partition(".")[0]), 0, 2, "", [event])
            write_suggestions(source, [suggestion], RATE, None)
            file = self.random.choice(sorted(source.rglob("*.txt")))
            file.write_text(file.read_text().replace("Unchecked", "Annotated"))
            self.random.choice([self.move, self.convert, self.delete])()
        else:
            file = source / "labels.csv" if kind == "table" else (source / name).with_suffix(".txt")
            file.parent.mkdir(parents=True)
            heading = f"filename\tonset\toffset\tlabel\n{name}\t" if kind == "table" else ""
            file.write_text(f"{heading}{event.onset}\t{event.offset}\t{event.label}\n")
        self.init(source)

    def lose_labels(self):
        read = {number_of(path) for path in self.files()} >= self.events.keys()
        if read and (sources := sorted(self.root.glob("labels*"))):
            self.init()
            shutil.rmtree(self.random.choice(sources))

    def init(self, *labels):
        initialise(self.audio, labels, self.root / "data")
        present = set(map(number_of, self.files()))
        listed = self.load()
        spare = self.root / "data/spare.tsv"
        unused = [number_of(self.audio / name) for name in spare.read_text().split()[1:]] if spare.exists() else []
        assert sorted(listed + unused) == sorted(present)

    def load(self):
        """As `run` does."""
        listed = []
        for name, split in load_corpus(self.root / "data/data.yaml").splits.items():
            for recording in split.recordings:
                listed.append(number := number_of(recording.path))
                assert self.roles.setdefault(number, kind_of(name).role) == kind_of(name).role
                if number in self.events and not recording.events:  # its class cannot be scored until it trains again
                    assert kind_of(name).role != "training"
                    assert recording.unjudged == (self.events[number][:2],)
                else:
                    assert recording.events == ((self.events[number],) if number in self.events else None)
        return listed

    def shuffle_and_load(self):
        self.init()
        before = self.load()
        for step in (self.move, self.add, self.convert, self.move):
            step()
        assert sorted(self.load()) == sorted(before)

    def predict(self):
        predict(self.detector, [self.audio], self.root / "found")
        self.predicted |= set(map(number_of, self.files()))
        with (self.root / "found/counts.tsv").open(encoding="utf-8") as file:
            names = [row["filename"] for row in csv.DictReader(file, delimiter="\t")]
        assert len(names) == len(set(names)) == len(self.predicted)


STEPS = "add add restore move move copy convert delete move_the_project label label label lose_labels init predict"


@pytest.mark.parametrize("seed", range(4))
def test_no_recording_changes_its_split_loses_its_labels_or_counts_twice(tmp_path, detector, seed):
    season = Season(tmp_path / "project", seed, detector)
    for _ in range(5):
        season.add()
    season.init()
    for step in [*season.random.choices([*STEPS.split(), "shuffle_and_load"], k=35), "init", "predict"]:
        print(step)  # for when it fails
        getattr(season, step)()
    assert season.events
