"""What the overlap of windows adds to accuracy on long recordings: those of `synth_val`, joined end to end."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from accuracy import mean_and_spread

from pmam_plugin import Detector
from pmam_plugin.audio.decoding import stream_audio
from pmam_plugin.corpus.corpus import Split
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.evaluation.metrics.summary import event_map, psds
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.kernels.allocator import reuse_freed_memory
from pmam_plugin.labels.events import Event, merge_overlaps

OVERLAPS = (0, 0.0625, 0.125, 0.25, 0.5)


def joined(split: Split, sample_rate: int, seed: int) -> tuple[np.ndarray, Reference]:
    """One recording of them all, in a random order and each at the same loudness."""
    sounds, events = [], []
    start = 0.0
    for number in np.random.default_rng(seed).permutation(len(split.recordings)):
        recording = split.recordings[number]
        sound = np.concatenate(list(stream_audio(recording.path, sample_rate)))
        sounds.append(sound / (10 * sound.std() + 1e-9))
        events += [Event(start + onset, start + offset, label) for onset, offset, label, _ in recording.events or ()]
        start += len(sound) / sample_rate
    return np.concatenate(sounds), Reference({"joined": merge_overlaps(events)}, {"joined": start}, 1)


def figures(detector: Detector, overlap: float, audio: np.ndarray, reference: Reference) -> tuple[float, float]:
    """Event mAP and PSDS1, with the detector's own post-processing."""
    (member,) = detector.members
    decode = member.decode.model_copy(update={"overlap": overlap})
    changed = replace(detector, members=[replace(member, decode=decode)])
    scores = {"joined": changed.postprocess(changed.scores(audio, member.grid.sample_rate))}
    return event_map(scores, reference), psds(scores, reference).value


def main() -> None:
    """Print a Markdown table, with the mean over the runs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path, nargs="+", help="such as several seeds; each gets another order")
    arguments = parser.parse_args()
    reuse_freed_memory()  # as the `pmam` command does
    split = load_corpus(arguments.data, only=["synth_val"]).splits["synth_val"]
    by_run = []
    for seed, run in enumerate(arguments.runs):
        detector = Detector.load(run)
        audio, reference = joined(split, detector.members[0].grid.sample_rate, seed)
        by_run.append([figures(detector, overlap, audio, reference) for overlap in OVERLAPS])
    print("| Overlap | Event mAP | PSDS1 |\n|---|---|---|")
    for overlap, scores in zip(OVERLAPS, np.transpose(by_run, (1, 2, 0)).tolist(), strict=True):
        print(f"| {overlap:g} | {' | '.join(map(mean_and_spread, scores))} |")


if __name__ == "__main__":
    main()
