"""How far `pmam calibrate` can be trusted, with true labels in the place of the person.

Each trial reviews a random half of the recordings, and tries the thresholds on the other half. A detection is right if
half of it lies in events of its class.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rare_events

from pmam_plugin import Detector, Event
from pmam_plugin.audio.finding import find_audio
from pmam_plugin.corpus.corpus import Recording
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.labels.events import union
from pmam_plugin.prediction.review.precision import BOUT, Calibration, choose_sample
from pmam_plugin.terminal import text_table

TARGET, GOOD_ENOUGH = 0.9, 0.85


class Detections(NamedTuple):
    """Those of one class: the number of each one's recording, its bout, its confidence, and whether it is right."""

    recording: np.ndarray
    bout: np.ndarray
    confidence: np.ndarray
    right: np.ndarray

    def where(self, chosen: np.ndarray) -> "Detections":
        """Some of them."""
        return Detections(*(column[chosen] for column in self))


def is_right(event: Event, recording: Recording) -> bool:
    """Whether half of it lies in true events."""
    truth = union([true[:2] for true in recording.events or () if true.label == event.label], recording.duration)
    inside = sum(max(min(offset, event.offset) - max(onset, event.onset), 0) for onset, offset in truth)
    return inside >= (event.offset - event.onset) / 2


def detect(detector: Detector, recordings: Sequence[Recording]) -> list[Detections]:
    """For each class that is detected."""
    rows = defaultdict(list)
    for number, recording in enumerate(recordings):
        for event in detector.events(recording.path):
            bout = f"{number} {event.onset // BOUT}"
            rows[event.label].append((number, bout, round(event.confidence, 4), is_right(event, recording)))
    return [Detections(*map(np.array, zip(*found, strict=True))) for found in rows.values()]


def pointwise(calibration: Calibration) -> float | None:
    """The confidence at which one detection's chance is the target, as BirdNET's users choose it."""
    found = calibration.levels[np.median(calibration.chances(), 0) >= TARGET]
    return float(found[0]) if len(found) else None


RULES: dict[str, Callable[[Calibration], float | None]] = {
    "pointwise": pointwise,
    "best guess": lambda calibration: calibration.threshold(TARGET, certainty=0.5),
    "pmam calibrate": lambda calibration: calibration.threshold(TARGET),
}


def rare_season(source: Path, split: str, rare: str, folder: Path) -> Sequence[Recording]:
    """Three hours with 90 events of the rare class, from the files of the bank that the split draws on."""
    bank = {sounds.name: find_audio(sounds) for sounds in sorted(source.iterdir()) if sounds.is_dir()}
    labels = rare_events.write_split(folder, bank, rare, 18, 90, rare_events.SPLITS[split][2])
    return [Recording(name, folder / name, 600, tuple(events)) for name, events in labels.items()]


def main() -> None:
    """Print the intervals' coverage, and a row for each way to choose a threshold."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path, help="a data file, or with --rare the bank of rare_events.py")
    parser.add_argument("split", help="synth_val to choose a method, and test to report it")
    parser.add_argument("--threshold", type=float, help="of the detector; by default its own")
    parser.add_argument("--rare", help="a folder of the bank")
    parser.add_argument("--answers", type=int, nargs="+", default=[50])
    parser.add_argument("--trials", type=int, default=20)
    arguments = parser.parse_args()
    detector = Detector.load(arguments.model, "cpu", "fp32").adjusted(arguments.threshold)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.rare:
            recordings = rare_season(arguments.data, arguments.split, arguments.rare, Path(folder, "audio"))
        else:
            recordings = load_corpus(arguments.data).splits[arguments.split].recordings
        classes = detect(detector, recordings)
    for answers in arguments.answers:
        measure(classes, len(recordings), answers, arguments.trials)


def measure(classes: Sequence[Detections], recordings: int, answers: int, trials: int) -> None:
    """Run the trials and print what they show."""
    rng = np.random.default_rng(0)
    reviews = 0
    intervals = []
    kept = defaultdict(list)  # by rule, whether each detection of the other half that reaches the threshold is right
    for _ in range(trials):
        is_reviewed = rng.permutation(recordings) % 2 == 0
        for detections in classes:
            if len(detections.right) > answers:  # otherwise all are answered, and the interval is the truth
                _, low, high = review(detections, answers, rng).precision()
                intervals.append((low <= detections.right.mean() <= high, high - low))
            reviewed, other = (detections.where(is_reviewed[detections.recording] == side) for side in (True, False))
            if len(reviewed.right):
                reviews += 1
                calibration = review(reviewed, answers, rng)
                for name, rule in RULES.items():
                    if (threshold := rule(calibration)) is not None:
                        kept[name].append(other.right[other.confidence >= threshold])
    right = np.concatenate([detections.right for detections in classes])
    print(
        f"{len(right)} detections of {len(classes)} classes, {right.mean():.0%} right; {reviews} reviews of {answers}"
    )
    if intervals:
        covered, width = np.mean(intervals, 0)
        print(f"{covered:.1%} of {len(intervals)} intervals cover the truth, and their mean width is {width:.2f}")
    rows = [["Rule", "thresholds", "that keep any", f"of which reach {GOOD_ENOUGH}", "pooled precision"]]
    for name in RULES:
        tried = [one for one in kept[name] if len(one)]
        reached = f"{np.mean([one.mean() >= GOOD_ENOUGH for one in tried]):.0%}" if tried else "-"
        pooled = f"{np.concatenate(tried).mean():.3f}" if tried else "-"
        rows.append([name, str(len(kept[name])), str(len(tried)), reached, pooled])
    print(text_table(rows))


def review(detections: Detections, answers: int, rng: np.random.Generator) -> Calibration:
    """What a person who knows the truth would give."""
    sample = choose_sample(detections.confidence, answers, rng)
    answered = detections.where(sample)
    return Calibration(answered.confidence, answered.right, answered.bout, np.delete(detections.confidence, sample))


if __name__ == "__main__":
    main()
