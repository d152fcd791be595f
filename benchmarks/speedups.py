"""What each hand-written CPU kernel saves of a training step, against torch's own operations in its place.

The times are CPU time, so other work on the machine matters little. Run it with OMP_NUM_THREADS=1.
"""

import argparse
import math
import time
from typing import NamedTuple

import torch

from pmam_plugin.config import load_config
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.hardware import autocast
from pmam_plugin.kernels.allocator import reuse_freed_memory
from pmam_plugin.kernels.switch import Speedup, without
from pmam_plugin.models.backbones import BACKBONES
from pmam_plugin.models.building import add_heads, build_trunk
from pmam_plugin.training.masked_prediction import MaskedPrediction
from pmam_plugin.training.mean_teacher import MeanTeacher
from pmam_plugin.training.phase import Phase

CLASSES, PROTOTYPES = 10, 30


class Case(NamedTuple):
    preset: str
    stage: str
    clips: int
    speedups: tuple[Speedup, ...]
    clip_seconds: float = 10


CASES = {
    "pmam_pretraining": Case("pmam", "pretraining", 1, ("attention", "dropout")),
    "pmam_finetuning": Case("pmam", "fine-tuning", 1, ("attention",)),
    "baseline": Case("baseline", "fine-tuning", 2, ("gru", "dropout")),
    "ffd_crnn": Case("ffd_crnn", "fine-tuning", 6, ("band_filter",)),
    "small": Case("small", "fine-tuning", 8, ("depthwise",), clip_seconds=1.6),
}


def make_phase(case: Case) -> tuple[Phase, Batch]:
    """The preset's network with random weights, and a batch of noise."""
    config = load_config(case.preset)
    trunk = build_trunk(config.model, case.clip_seconds, BACKBONES[config.model.backbone.name]())
    shape = (case.clips, trunk.grid.frames)
    batch = Batch(
        audio=torch.randn(case.clips, trunk.grid.samples),
        valid=torch.ones(shape, dtype=torch.bool),
        strong=torch.rand(*shape, CLASSES),
        weak=torch.rand(case.clips, CLASSES),
        class_mask=torch.ones(case.clips, CLASSES, dtype=torch.bool),
        has_strong=torch.arange(case.clips) % 2 == 0,
        has_weak=torch.ones(case.clips, dtype=torch.bool),
        pseudo=torch.randn(*shape, PROTOTYPES).softmax(2),
        embeddings=torch.randn(case.clips, 496, trunk.backbone.width) if trunk.embedding_source else None,
    )
    plan = BatchPlan([(range(case.clips), case.clips)], seed=0)
    if case.stage == "pretraining":
        means = torch.randn(PROTOTYPES, trunk.backbone.width)
        return MaskedPrediction(trunk, means, config.pretrain, None, plan), batch
    model = add_heads(trunk, [str(number) for number in range(CLASSES)])
    return MeanTeacher(model, config.finetune, "full", None, plan), batch


def time_step(phase: Phase, optimiser: torch.optim.Optimizer, batch: Batch, precision: str) -> float:
    start = time.process_time()
    with autocast(precision, torch.device("cpu")):
        loss = phase.losses(phase.draw_step(batch))["loss"]
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"some of {', '.join(CASES)}")
    parser.add_argument("--precision", nargs="+", default=["bf16", "fp32"])
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--clips", type=int, help="in a step, in place of each case's own number")
    arguments = parser.parse_args()
    reuse_freed_memory()
    for name in arguments.cases:
        case = CASES[name]._replace(clips=arguments.clips or CASES[name].clips)
        phase, batch = make_phase(case)
        optimiser = phase.configure_optimizers()
        for precision in arguments.precision:
            time_step(phase, optimiser, batch, precision)  # touches fresh memory
            seconds = dict.fromkeys([(), *((speedup,) for speedup in case.speedups)], math.inf)
            for turned_off in list(seconds) * arguments.repeats:
                with without(*turned_off):
                    seconds[turned_off] = min(seconds[turned_off], time_step(phase, optimiser, batch, precision))
            for speedup in case.speedups:
                fast, plain = seconds[()], seconds[(speedup,)]
                figures = f"{fast:7.3f} s with it, {plain:7.3f} s without: it saves {1 - fast / plain:4.0%}"
                print(f"{name:<18}{precision:<6}{speedup:<13}{figures}", flush=True)


if __name__ == "__main__":
    main()
