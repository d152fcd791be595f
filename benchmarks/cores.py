"""`pmam predict` with no options on two cores against one, for many short files and for one long one. Linux only."""

import argparse
import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

from pmam_plugin.audio.decoding import stream_audio
from pmam_plugin.audio.finding import find_audio
from pmam_plugin.terminal import text_table

SAMPLE_RATE = 44_100


def write_audio(source: Path, folder: Path, hours: float) -> None:
    """The source's files over and over, each time at another gain: as `short` files, as one `long` one, and `one`."""
    for name in ("short", "long", "one"):
        (folder / name).mkdir()
    with soundfile.SoundFile(folder / "long/all.wav", "w", SAMPLE_RATE, 1) as long:
        for number, path in enumerate(itertools.cycle(find_audio(source))):
            audio = np.concatenate(list(stream_audio(path, SAMPLE_RATE))) * 0.9999**number
            soundfile.write(folder / f"short/{number}.wav", audio, SAMPLE_RATE)
            long.write(audio)
            if long.frames > hours * 3600 * SAMPLE_RATE:
                break
    soundfile.write(folder / "one/one.wav", audio, SAMPLE_RATE)


def predict(model: Path, audio: Path, cores: int) -> tuple[float, bytes]:
    """The command's seconds on that many cores with an empty cache, and its events."""
    with tempfile.TemporaryDirectory() as out:
        environment = {key: value for key, value in os.environ.items() if not key.endswith("_NUM_THREADS")}
        pin = functools.partial(os.sched_setaffinity, 0, sorted(os.sched_getaffinity(0))[:cores])
        command = [sys.executable, "-m", "pmam_plugin", "predict", model, audio, "--out", f"{out}/found"]
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True, env=environment | {"PMAM_CACHE": out}, preexec_fn=pin)
        return time.perf_counter() - started, Path(out, "found/events.tsv").read_bytes()


def main() -> None:
    """Print a row for each kind of job."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("audio", type=Path, help="a folder of short recordings")
    parser.add_argument("--hours", type=float, default=3)
    arguments = parser.parse_args()
    rows = [["Audio", "Seconds on one core", "On two", "Ratio", "Equal events"]]
    with tempfile.TemporaryDirectory() as folder:
        write_audio(arguments.audio, Path(folder), arguments.hours)
        predict(arguments.model, Path(folder, "one"), 1)  # so that the libraries are in the system's cache
        for name, title in (("one", "One short file"), ("short", "Many short files"), ("long", "One long file")):
            (one, first), (two, second) = (predict(arguments.model, Path(folder, name), cores) for cores in (1, 2))
            rows.append([title, f"{one:.1f}", f"{two:.1f}", f"{one / two:.2f}", str(first == second)])
    print(text_table(rows))


if __name__ == "__main__":
    main()
