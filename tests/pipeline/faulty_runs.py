"""Runs that are killed or that run out of disk, and then run again. test_faults.py starts this and judges it.

Each run is a fork, which spares it the imports.
"""

import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import time
from pathlib import Path

import peft  # noqa: F401
import sed_eval  # noqa: F401
import sklearn.cluster  # noqa: F401
import torch
from conftest import QUICK

from pmam_plugin import cli
from pmam_plugin.training.phase import Phase

data, out = map(Path, sys.argv[1:3])
SETTINGS = ["pretrain.iterations=1", "model.feature_norm=position", "postprocess.median.tune=false"]
training_step = Phase.training_step


def command(name, cache, largest_file):
    def noted_step(phase, batch):
        with (out / f"{name}.steps").open("a") as file:
            file.write("x")
        return training_step(phase, batch)

    Phase.training_step = noted_step
    sys.stderr = sys.stdout = (out / f"{name}.log").open("a", buffering=1)
    if largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    sys.argv = ["pmam", "run", "--config", "demo", "--data", str(data), "--out", str(out / name), *QUICK, *SETTINGS]
    sys.argv.append(f"runtime.cache_dir={out / f'{cache or name}.cache'}")
    cli.main()


def start(name, cache=None, largest_file=None):
    process = multiprocessing.get_context("fork").Process(target=command, args=(name, cache, largest_file))
    process.start()
    return process


def finish(*processes):
    return [process.join() or process.exitcode for process in processes]


torch.set_num_threads(1)
finish(start("warm"))
began = time.monotonic()
finish(start("whole"), start("twin"))
seconds, record = time.monotonic() - began, {}
random.seed(0)
signals = [signal.SIGKILL] * 20 + [signal.SIGINT, signal.SIGTERM] * 2
moments = [(n + random.random()) / 20 for n in range(20)] + [0.3, 0.4, 0.6, 0.65]
for pair in zip(range(0, 24, 2), range(1, 24, 2), strict=True):
    began, processes = time.monotonic(), [start(f"killed-{n}") for n in pair]
    for n, process in zip(pair, processes, strict=True):
        time.sleep(max(began + moments[n] * seconds - time.monotonic(), 0))
        if process.is_alive():
            os.kill(process.pid, signals[n])
    for n, status in zip(pair, finish(*processes), strict=True):
        folder = out / f"killed-{n}"
        stages = [path.name.rpartition("-")[0] for path in folder.glob("stages/*.partial")]
        record[f"killed-{n}"] = {"status": status, "finished": (folder / "results.json").exists(), "stages": stages}
    finish(*(start(f"killed-{n}") for n in pair))
for size in (30_000, 1_000_000):
    record[f"full-{size}"] = {"status": finish(start(f"full-{size}", largest_file=size))[0]}
    finish(start(f"full-{size}"))
finish(start("cache-1", "shared"), start("cache-2", "shared"))
record["same"] = {"status": sorted(finish(start("same"), start("same")))}
(out / "record.json").write_text(json.dumps(record))
