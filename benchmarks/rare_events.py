"""`small` on one rare class in hours of other sounds, beside a season of unlabelled audio.

The sounds come from a bank with a folder for each class. Training, validation and test share no file of it.
"""

import argparse
import functools
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import soundfile

from pmam_plugin import pipeline
from pmam_plugin.audio.decoding import stream_audio
from pmam_plugin.audio.finding import find_audio
from pmam_plugin.config import load_config
from pmam_plugin.console import reporting, show_results
from pmam_plugin.corpus.data_file import DATA_FILE_NAME, Source, corpus_folder, write_data_file
from pmam_plugin.files import require_empty
from pmam_plugin.kernels.allocator import reuse_freed_memory
from pmam_plugin.labels.desed import write_strong
from pmam_plugin.labels.events import Event
from pmam_plugin.prepare.soundscapes import audible_spans, mix_soundscape

SAMPLE_RATE = 16_000
SCENE, SCENES_A_RECORDING = 10, 60  # seconds; so a recording lasts ten minutes
RECORDINGS_AN_HOUR = 6
# By split: its recordings, the rare class's events, and which of every five files of the bank it draws on.
SPLITS = {"strong": (30, 30, (0, 1, 2)), "synth_val": (3, 10, (3,)), "test": (6, 30, (4,))}
UNLABELLED = (RECORDINGS_AN_HOUR, 6, (0, 1, 2))
RARE_SNR_DB = (0, 10)  # above everything else in its scene


@functools.cache
def load(path: Path) -> np.ndarray:
    """A sound from the bank, from where it is first heard to where it is last."""
    sound = np.concatenate(list(stream_audio(path, SAMPLE_RATE)))
    spans = audible_spans(sound, SAMPLE_RATE)
    return sound[spans[0].start : spans[-1].stop][: SCENE * SAMPLE_RATE // 2]


def draw(files: Sequence[Path], rng: np.random.Generator) -> np.ndarray:
    """One of those sounds."""
    return load(files[rng.integers(len(files))])


def write_split(
    folder: Path, bank: Mapping[str, list[Path]], rare: str, recordings: int, events: int, parts: Sequence[int]
) -> dict[str, list[Event]]:
    """Scenes of the other classes, end to end, with `events` of the rare one added. Returns those by file name."""
    rng = np.random.default_rng([recordings, events])
    files = {name: [path for at, path in enumerate(paths) if at % 5 in parts] for name, paths in bank.items()}
    others = {name: functools.partial(draw, paths) for name, paths in files.items() if name != rare}
    with_rare = set(rng.choice(recordings * SCENES_A_RECORDING, events, replace=False))
    labels: dict[str, list[Event]] = {}
    folder.mkdir()
    for number in range(recordings):
        name = f"{number}.wav"
        labels[name] = []
        scenes = [mix_soundscape(rng, others, SAMPLE_RATE, SCENE).audio for _ in range(SCENES_A_RECORDING)]
        for place, scene in enumerate(scenes):
            if number * SCENES_A_RECORDING + place in with_rare:
                sound = draw(files[rare], rng)
                start = int(rng.integers(len(scene) - len(sound)))
                gain = 10 ** (rng.uniform(*RARE_SNR_DB) / 20) * scene.std() / sound.std()
                scene[start : start + len(sound)] += gain * sound
                onset = place * SCENE + start / SAMPLE_RATE
                labels[name].append(Event(onset, onset + len(sound) / SAMPLE_RATE, rare))
        audio = np.concatenate(scenes)
        soundfile.write(folder / name, audio / np.abs(audio).max(), SAMPLE_RATE)
    return labels


def make_corpus(out: Path, bank_folder: Path, rare: str, unlabelled_hours: int) -> None:
    """The unlabelled audio is one hour under many names, which take no room but must each be read."""
    bank = {folder.name: find_audio(folder) for folder in sorted(bank_folder.iterdir()) if folder.is_dir()}
    with corpus_folder(out) as draft:
        sources = {"unlabeled": Source(Path("unlabeled"), "none")}
        for split, plan in SPLITS.items():
            write_strong(draft / f"{split}.tsv", write_split(draft / split, bank, rare, *plan))
            sources[split] = Source(Path(split), "strong", Path(f"{split}.tsv"))
        for name in write_split(draft / "unlabeled", bank, rare, *UNLABELLED):
            for hour in range(1, unlabelled_hours):
                (draft / "unlabeled" / f"{hour}-{name}").hardlink_to(draft / "unlabeled" / name)
        write_data_file(draft, sources)


def gigabytes(folder: Path) -> float:
    """What the files in it take."""
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e9


def main() -> None:
    """Make the corpus, train from an empty cache, and print the scores, the time and the disk."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bank", type=Path)
    parser.add_argument("rare", help="the name of one of its folders")
    parser.add_argument("out", type=Path, help="gets the corpus, the cache and the run")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--unlabelled-hours", type=int, default=500)
    parser.add_argument("--corpus-only", action="store_true", help="train nothing")
    arguments = parser.parse_intermixed_args()
    corpus, cache, run = (arguments.out / name for name in ("corpus", "cache", "run"))
    require_empty(cache)
    require_empty(run)
    if not corpus.exists():
        make_corpus(corpus, arguments.bank, arguments.rare, arguments.unlabelled_hours)
    if arguments.corpus_only:
        return

    reuse_freed_memory()  # as the `pmam` command does
    config = load_config("small", ["seed=1", f"runtime.cache_dir={cache}", *arguments.overrides])
    started = time.monotonic()
    with reporting():
        show_results(pipeline.run(config, corpus / DATA_FILE_NAME, run), run)
    print(f"{(time.monotonic() - started) / 60:.1f} min; cache {gigabytes(cache):.2f} GB; run {gigabytes(run):.2f} GB")


if __name__ == "__main__":
    main()
