"""Recordings, rounds of suggestions about them, and what `init` makes of those."""

import numpy as np
import soundfile

from pmam_plugin.audio.finding import name_inputs
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.corpus.splits import kind_of
from pmam_plugin.labelling.output import Suggestion, write_suggestions
from pmam_plugin.labels.events import Event

RAVEN = "suggestions.selections.txt"


def record(path, seed, seconds=9):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.random.default_rng(seed).normal(0, 0.1, seconds * 4000), 4000)


def two_sites(folder):
    for number in range(20):
        record(folder / f"audio/site{number % 2}/{number // 2}.wav", number)
    return folder / "audio"


def suggested(audio, name, numbers, onset=3, label="Wren"):
    """A stretch of three seconds in each of those recordings, with one detection."""
    recordings = name_inputs([audio])
    detections = [Event(onset + 1, onset + 2, label, 0.6)]
    folder = audio.parent / name
    write_suggestions(
        folder, [Suggestion(recordings[n], onset, onset + 3, "", detections) for n in numbers], 4000, None
    )
    return folder


def edit(path, old="Unchecked", new="Annotated", count=-1):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, count))


def append(path, line):
    path.write_text(path.read_text() + line + "\n")


def timed(data):
    splits = load_corpus(data).splits.values()
    return {r.id: (r.events, r.unjudged) for split in splits for r in split.recordings if r.events is not None}


def roles(data):
    return {r.id: kind_of(name).role for name, split in load_corpus(data).splits.items() for r in split.recordings}


CHECKED = ((Event(4, 5, "Wren"),), ((0, 3), (6, 9)))
