"""How many times real time a detector runs, from files to events: by the command, the Python API and a live stream."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
import torch

from pmam_plugin import Detector
from pmam_plugin.audio.decoding import audio_header
from pmam_plugin.audio.finding import find_audio
from pmam_plugin.kernels.allocator import reuse_freed_memory
from pmam_plugin.terminal import text_table

CHUNK = 0.1  # seconds that a microphone hands over at a time


def by_command(arguments: argparse.Namespace) -> None:
    """With starting Python, loading the model and writing every output."""
    with tempfile.TemporaryDirectory() as out:
        command = ["predict", arguments.model, arguments.audio, "--out", out, "--precision", arguments.precision]
        command += ["--device", "cpu", "--processes", str(arguments.processes)]
        subprocess.run([sys.executable, "-m", "pmam_plugin", *command], check=True, capture_output=True)


def live(detector: Detector, files: list[Path]) -> None:
    """One stream for each file."""
    for path in files:
        with soundfile.SoundFile(path) as file:
            stream = detector.stream(file.samplerate)
            for chunk in file.blocks(round(CHUNK * file.samplerate), dtype="float32"):
                stream.push(chunk)
            stream.finish()


def birdnet_speed(file: Path, windows: int = 100) -> float:
    """Times real time of BirdNET's network alone under LiteRT, on 3 s windows that do not overlap."""
    from ai_edge_litert.interpreter import Interpreter

    network = Interpreter(str(file), num_threads=torch.get_num_threads())
    network.allocate_tensors()
    (audio,) = network.get_input_details()
    network.set_tensor(audio["index"], np.random.default_rng(0).standard_normal(audio["shape"], np.float32))
    network.invoke()
    return 3 * windows / seconds_of(lambda: [network.invoke() for _ in range(windows)])


def seconds_of(work: Callable[[], object]) -> float:
    """By the wall clock."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    """Print a row for each interface. OMP_NUM_THREADS=1 holds all three to one core."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("audio", type=Path, help="a folder of WAV or FLAC files")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--processes", type=int, default=1, help="for the command")
    parser.add_argument("--birdnet", type=Path, help="its TFLite file, to time after each interface")
    parser.add_argument("--only", nargs="+", choices=["command", "api", "stream"])
    arguments = parser.parse_args()
    reuse_freed_memory()  # as the command does
    files = find_audio(arguments.audio)
    duration = sum(audio_header(path).duration for path in files)
    detector = Detector.load(arguments.model, "cpu", arguments.precision)
    interfaces = {
        "command": lambda: by_command(arguments),
        "api": lambda: detector.predict(arguments.audio),
        "stream": lambda: live(detector, files),
    }
    print(f"{len(files)} files, {duration / 3600:.2f} hours, {torch.get_num_threads()} threads")
    rows = [["Interface", "Times real time", "BirdNET's", "Ratio"]]
    for name in arguments.only or interfaces:
        ours = duration / seconds_of(interfaces[name])
        peer = birdnet_speed(arguments.birdnet) if arguments.birdnet else None
        rows.append([name, f"{ours:.0f}", *([f"{peer:.0f}", f"{ours / peer:.2f}"] if peer else ["", ""])])
    print(text_table(rows))


if __name__ == "__main__":
    main()
