"""Speed and memory. docs/speed.md explains the figures. Run it on a quiet machine."""

import argparse
import functools
import json
import multiprocessing
import platform
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pipeline_parts as parts
import torch
from steps import GPU, Bench, peak_gigabytes
from timing import PLAIN_FP32, Yardstick, passt_file

from pmam_plugin.hardware import choose_device, choose_precision

YARDSTICK = Yardstick()
WINDOWS = "model.local_windows={length: 5.12}"
COMPILED = "runtime.compile=true"  # as a round of pretraining is at its real length
STEPS = {
    "pretrain_step": ("pretrain_step", [COMPILED]),
    "pretrain_step_cached": ("pretrain_step", [COMPILED, "pretrain.cache_frozen=true"]),
    "finetune_step": ("finetune_step", []),
    "inference": ("inference", []),
    "finetune_step_compiled": ("finetune_step", [COMPILED]),
    "finetune_step_local_windows": ("finetune_step", [WINDOWS]),
    "inference_local_windows": ("inference", [WINDOWS]),
    "pretrain_step_fp32": ("pretrain_step", [PLAIN_FP32]),
    "finetune_step_fp32": ("finetune_step", [PLAIN_FP32]),
    "inference_fp32": ("inference", [PLAIN_FP32]),
}
IN_YARDSTICKS = {*STEPS, "sebb", "sebb_tuning", "sebb_156_frames", "sebb_tuning_156_frames"}


def step(name: str, batch: int, repeats: int, folder: Path) -> parts.Figures:
    measure, overrides = STEPS[name]
    bench = Bench(folder, "pmam", batch, repeats, overrides)
    if not GPU:  # a shared CPU's speed drifts, so the yardstick is timed between the steps
        bench.clock.between = YARDSTICK
    seconds = getattr(bench, measure)()
    return {name: seconds} | ({f"{name}_clips_per_second": 1 / seconds, f"{name}_gb": peak_gigabytes()} if GPU else {})


def finetune_memory(folder: Path) -> parts.Figures:
    Bench(folder, "pmam", 2, 3).finetune_step()
    return {"finetune_batch_2_gb": peak_gigabytes()}


def with_yardstick(measure: Callable[[Path], parts.Figures], folder: Path) -> tuple[parts.Figures, parts.Figures]:
    figures = measure(folder)
    if figures.keys() & IN_YARDSTICKS:
        YARDSTICK()
    return figures, {name: value / YARDSTICK.seconds for name, value in figures.items() if name in IN_YARDSTICKS}


def in_own_process(work: Callable[..., object], *arguments: object) -> object:
    """So that one measurement's memory and threads are not the next one's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--batch", type=int, default=18 if GPU else 4, help="clips in a step (%(default)s)")
    parser.add_argument("--repeats", type=int, default=3, help="timed steps, or laps of 20 on a GPU (%(default)s)")
    parser.add_argument("names", nargs="*", help="measurements, or `all`; by default the four main steps")
    arguments = parser.parse_args()
    measures = {name: functools.partial(step, name, arguments.batch, arguments.repeats) for name in STEPS} | {
        "finetune_memory": finetune_memory,
        **{f"prototype_memory_{n}": functools.partial(parts.prototype_memory, clips=n) for n in (2000, 20_000)},
        **{f"predict_{n}_minutes": functools.partial(parts.long_recording, minutes=n) for n in (10, 600)},
        **{f.__name__: f for f in (parts.gmm, parts.postprocessing, parts.scoring, parts.loading, parts.help_command)},
    }
    names = list(measures) if arguments.names == ["all"] else arguments.names or list(STEPS)[:4]
    if unknown := set(names) - measures.keys():
        parser.error(f"no measurement is called {', '.join(unknown)}; choose from {', '.join(measures)}")

    device = torch.cuda.get_device_name() if GPU else f"{platform.machine()}, {torch.get_num_threads()} threads"
    machine = {"device": device, "precision": choose_precision("auto", choose_device()), "torch": torch.__version__}
    results = {"yardsticks": {}, "figures": {}, "machine": machine, "batch": arguments.batch}
    with tempfile.TemporaryDirectory() as folder:
        in_own_process(passt_file, Path(folder))
        for name in names:
            figures, yardsticks = in_own_process(with_yardstick, measures[name], Path(folder))
            results["figures"] |= figures
            results["yardsticks"] |= yardsticks
            for key, value in figures.items():
                line = f"{key:<44}{value:10.4g}" + (f" s {yardsticks[key]:7.3f} Y" if key in yardsticks else "")
                print(line, file=sys.stderr if arguments.json else sys.stdout, flush=True)
    print(json.dumps(results, indent=2) if arguments.json else machine)


if __name__ == "__main__":
    main()
