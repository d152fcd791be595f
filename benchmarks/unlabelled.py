"""What 500 hours of unlabelled audio cost before training, with `max_unlabelled_hours`."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

from pmam_plugin.config.runtime import RuntimeSettings
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.data.subsample import cap_unlabelled
from pmam_plugin.pipeline.context import convert_audio
from pmam_plugin.training.cluster.processes import Cluster

RECORDINGS = 500
RECORDED_RATE = 48_000
CLIP_SECONDS = 5


def write_recordings(folder: Path) -> Path:
    """An hour of noise under 500 names, which takes the room of one."""
    (folder / "audio").mkdir()
    minute = np.random.default_rng(0).integers(-3000, 3000, 60 * RECORDED_RATE, np.int16)
    with soundfile.SoundFile(folder / "hour.wav", "w", RECORDED_RATE, 1) as file:
        for _ in range(60):
            file.write(minute)
    for number in range(RECORDINGS):
        (folder / "audio" / f"{number}.wav").hardlink_to(folder / "hour.wav")
    (folder / "data.yaml").write_text("data: {unlabeled_folder: audio}")
    return folder / "data.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, default=5)
    parser.add_argument("--sample-rate", type=int, default=32_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        data_file = write_recordings(Path(name))
        cluster = Cluster(RuntimeSettings(gpus=0, cache_dir=Path(name, "cache")))
        started = time.process_time()
        corpus = cap_unlabelled(load_corpus(data_file), arguments.hours, CLIP_SECONDS, seed=0)
        audio = convert_audio(corpus, arguments.sample_rate, cluster)
        seconds = time.process_time() - started
        gigabytes = sum(entry.file.stat().st_size for entry in audio.values()) / 1e9
    print(f"{arguments.hours:g} of {RECORDINGS} hours: {seconds:.0f} s of CPU time, {gigabytes:.2f} GB in the cache")


if __name__ == "__main__":
    main()
