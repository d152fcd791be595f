"""Build a benchmark corpus from Git clones of public repositories. Bare clones will do.

The audio is for measuring only, and is not ours to pass on.
"""

import argparse
import inspect
import io
import json
import subprocess
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import soundfile
from esc10_mixes import FOLDS, write_mixes

from pmam_plugin.corpus.data_file import Source, corpus_folder, write_data_file
from pmam_plugin.files import require_empty
from pmam_plugin.labels.desed import write_strong
from pmam_plugin.labels.events import Event

BIRD_CLASSES = 20  # those that occur in the most files
BIRD_SHARES = {"strong": 0.5, "test": 0.3, "synth_val": 0.2}
FINCH_FILES = {"test": 40, "synth_val": 6, "strong": 2}  # of about 10 s each; the others are unlabelled
DRUM_TRACKS = (
    "80sRock", "Beatles", "Britpop", "Country1", "Grunge", "Hendrix", "Punk", "Reggae",
    "Rock", "Rockabilly", "Shadows", "SpeedMetal", "Zeppelin",
)  # fmt: skip
SHORTEST_PAUSE = 0.01  # seconds; events of one class that are closer become one
TIME_DECIMALS = 4


class Tree(NamedTuple):
    """A folder as it was in one commit of a clone."""

    clone: Path
    commit: str
    folder: str

    def read(self, name: str) -> bytes:
        """The file at that path in the folder."""
        return self._git("show", name)

    def names(self, subfolder: str = "", suffix: str = ".wav") -> list[str]:
        """What a subfolder holds with that suffix."""
        listing = self._git("ls-tree --name-only", subfolder).decode()
        return [name for name in listing.splitlines() if name.endswith(suffix)]

    def _git(self, command: str, name: str) -> bytes:
        path = f"{self.folder}/{name}".strip("/")
        return subprocess.check_output(["git", "-C", self.clone, *command.split(), f"{self.commit}:{path}"])


def new_file(*parts: Path | str) -> Path:
    """That path, once its folder exists."""
    path = Path(*parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def tidied(events: Sequence[Event], duration: float) -> list[Event]:
    """With short pauses closed, and ending within their recording."""
    joined: list[Event] = []
    for event in sorted(events, key=lambda event: (event.label, event.onset)):
        if joined and joined[-1].label == event.label and event.onset - joined[-1].offset < SHORTEST_PAUSE:
            joined[-1] = joined[-1]._replace(offset=max(joined[-1].offset, event.offset))
        else:
            joined.append(event)
    return [
        Event(round(event.onset, TIME_DECIMALS), round(min(event.offset, duration), TIME_DECIMALS), event.label)
        for event in joined
    ]


def write_tables(out: Path, events: Mapping[str, list[Event]]) -> None:
    """The labels and the data file, for the audio in out/audio/SPLIT."""
    sources = {"unlabeled": Source(Path("audio/unlabeled"), "none")}
    for split in ("strong", "synth_val", "test"):
        files = sorted((out / "audio" / split).iterdir())
        labels = {file.name: tidied(events.get(file.name, []), soundfile.info(file).duration) for file in files}
        write_strong(out / f"{split}.tsv", labels)
        sources[split] = Source(Path("audio", split), "strong", Path(f"{split}.tsv"))
    write_data_file(out, sources)


def split_evenly(groups: Sequence[Sequence[str]]) -> dict[str, str]:
    """Each file's split. Group by group, a file goes to the split that is furthest below its share of that group."""
    random, split_of = np.random.RandomState(0), {}
    for files in groups:
        for name in random.permutation([name for name in files if name not in split_of]):
            taken = [split_of.get(other) for other in files]
            split_of[name] = min(BIRD_SHARES, key=lambda split: taken.count(split) / BIRD_SHARES[split])
    return split_of


def birds(out: Path, audio_clone: Path, label_clone: Path) -> None:
    """NIPS4Bplus, from github.com/jasontran600/multibird_species_classification and github.com/UCSD-E4E/PyHa."""
    top = "NIPS4B_BIRD_CHALLENGE_TRAIN_TEST_WAV"
    audio = Tree(audio_clone, "ba6c2cd4c1a5eb71578a9e00296016e3d11fa087", top)
    labels = Tree(label_clone, "22d68a891f1d4262d7ccd88616d3acd011403291", top)
    table = pd.read_csv(io.BytesIO(labels.read("NIPS4B_PyHa_Format.csv")))
    table = table.rename(columns={"IN FILE": "file", "MANUAL ID": "label"}).query("DURATION > 0").dropna(subset="label")
    files_by_class = table[~table.label.isin(["Unknown", "Human"])].groupby("label").file.nunique()
    classes = files_by_class.sort_values(ascending=False, kind="stable").index[:BIRD_CLASSES]

    rarest_first = [sorted(set(table.file[table.label == label])) for label in classes[::-1]]
    for name, split in split_evenly([*rarest_first, sorted(set(table.file))]).items():
        new_file(out, "audio", split, name).write_bytes(audio.read(f"train/{name}"))
    for name in audio.names("test"):
        new_file(out, "audio/unlabeled", name).write_bytes(audio.read(f"test/{name}"))
    events = defaultdict(list)
    for row in table[table.label.isin(classes)].itertuples():
        events[row.file].append(Event(row.OFFSET, row.OFFSET + row.DURATION, row.label))
    write_tables(out, events)


def finch(out: Path, clone: Path) -> None:
    """The annotated parts of Bird0 in Koumura's BirdsongRecognition, from github.com/vocalpy/crowsetta."""
    bird = Tree(clone, "87c5a4a9eb0b49fd3ca9d789a79998d645bcc271", "tests/data_for_tests/birdsongrec/Bird0")
    sequences, events = defaultdict(list), defaultdict(list)
    for sequence in ElementTree.fromstring(bird.read("Annotation.xml")).iter("Sequence"):
        sequences[sequence.findtext("WaveFileName")].append(sequence)
    splits = iter([split for split, count in FINCH_FILES.items() for _ in range(count)])
    for name in np.random.RandomState(0).permutation(sorted(sequences)):
        split = next(splits, "unlabeled")
        samples, rate = soundfile.read(io.BytesIO(bird.read(f"Wave/{name}")), dtype="int16")
        for sequence in sequences[name]:
            start, stop = _samples_of(sequence)
            clip = f"{Path(name).stem}_{start}.wav"
            soundfile.write(new_file(out, "audio", split, clip), samples[start:stop], rate)
            for note in sequence.iter("Note"):
                onset, offset = _samples_of(note)
                events[clip].append(Event(onset / rate, offset / rate, f"s{note.findtext('Label')}"))
    write_tables(out, events)


def _samples_of(element: ElementTree.Element) -> tuple[int, int]:
    start = int(element.findtext("Position", ""))
    return start, start + int(element.findtext("Length", ""))


def esc10(out: Path, clone: Path) -> None:
    """Mixes of ESC-10, from github.com/karolpiczak/ESC-10. OUT/sounds gets the recordings, for rare_events.py."""
    recordings = Tree(clone, "553c8f1743b9dba6b282e1323c3ca8fa76923448", "")
    folds = set("".join(FOLDS.values()))
    for folder in (name for name in recordings.names(suffix="") if " - " in name):
        label = folder.partition(" - ")[2].replace(" ", "_")
        for name in recordings.names(folder, ".ogg"):
            if name[0] in folds:
                new_file(out, "sounds", label, name).write_bytes(recordings.read(f"{folder}/{name}"))
    write_mixes(out, out / "sounds")


def drums(out: Path, clone: Path) -> None:
    """Part of MDB Drums (CC BY-NC-SA 4.0), from github.com/CarlSouthall/MDBDrums. It is left for `pmam init`."""
    tracks = Tree(clone, "b29e2d63c3a023506f4bf353c5b2e8a558eed135", "MDB Drums")
    for track in (f"MusicDelta_{name}" for name in DRUM_TRACKS):
        new_file(out, "audio", f"{track}_Drum.wav").write_bytes(tracks.read(f"audio/drum_only/{track}_Drum.wav"))
        new_file(out, "labels", f"{track}_Drum.txt").write_bytes(tracks.read(f"annotations/class/{track}_class.txt"))


def meerkat(out: Path, clone: Path) -> None:
    """Calls that often touch the next, from github.com/nianlonggu/WhisperSeg. They are left for `pmam init`."""
    examples = Tree(clone, "b9e79d43024ce86d1c5ab624d27dcede4cbbf169", "data/example_subset/Meerkat/test")
    events = {}
    for name in examples.names():
        new_file(out, "audio", name).write_bytes(examples.read(name))
        calls = json.loads(examples.read(f"{Path(name).stem}.json"))
        events[name] = [Event(*times, "call") for times in zip(calls["onset"], calls["offset"], strict=True)]
    write_strong(out / "labels.tsv", events)


def main() -> None:
    """Build the corpus that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for build in (birds, finch, esc10, drums, meerkat):
        command = commands.add_parser(build.__name__, help=build.__doc__, description=build.__doc__)
        command.set_defaults(build=build)
        for name in inspect.signature(build).parameters:
            command.add_argument(name, type=Path)
    arguments = vars(parser.parse_args())
    build, out = arguments.pop("build"), arguments.pop("out")
    require_empty(out)
    with corpus_folder(out) as draft:
        build(draft, **arguments)


if __name__ == "__main__":
    main()
