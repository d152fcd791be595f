"""Training steps and inference, through the code that a run uses."""

import math
import resource
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from timing import fastest, now, passt_file

from pmam_plugin.config import Config, load_config
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.data.clip_arrays import ShardedArrays
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.demo import make_corpus
from pmam_plugin.kernels.allocator import reuse_freed_memory
from pmam_plugin.kernels.switch import speedups
from pmam_plugin.models.building import add_heads, build_trunk
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.stages.pretrain import frozen_blocks_once
from pmam_plugin.pipeline.stages.score import score_split
from pmam_plugin.pipeline.store.stage import RunFolder
from pmam_plugin.prediction import Detector, Scorer
from pmam_plugin.training.cluster.processes import Cluster
from pmam_plugin.training.inference import store_arrays
from pmam_plugin.training.loop import fit
from pmam_plugin.training.masked_prediction import MaskedPrediction
from pmam_plugin.training.mean_teacher import MeanTeacher
from pmam_plugin.training.phase import STEPS_UNREAD, Phase

GPU = torch.cuda.is_available()
CLASSES = [f"class {number}" for number in range(10)]


class StepClock(Callback):
    """Times from one step's end to a later one's, so that loading, the optimiser and the EMA count too."""

    def __init__(self, lap: int) -> None:
        self.lap = lap
        self.steps = 0
        self.last = -math.inf
        self.between: Callable[[], None] = lambda: None
        self.seconds: list[float] = []

    def on_train_batch_end(self, *_: Any) -> None:
        self.steps += 1
        if self.steps % self.lap == 0:
            self.seconds.append((now() - self.last) / self.lap)
            self.between()
            self.last = now()


class Bench:
    """A preset's model, and a lap's ten-second clips on disk. Its measures are seconds a clip."""

    def __init__(self, folder: Path, preset: str, batch: int, repeats: int, overrides: Sequence[str] = ()) -> None:
        self.clock = StepClock(STEPS_UNREAD if GPU else 1)  # a GPU is waited for no more often than in training
        schedule = f"{{epochs: 1, steps_per_epoch: {(repeats + 1) * self.clock.lap}}}"
        settings = [f"pretrain={schedule}", f"finetune.full={schedule}", f"runtime.cache_dir={folder / 'cache'}"]
        if load_config(preset).model.backbone.name == "passt":
            settings.append(f"model.backbone.weights={passt_file(folder)}")
        self.config: Config = load_config(preset, [*settings, *overrides])
        self.folder = folder
        self.batch = batch
        self.repeats = repeats
        self.cluster = Cluster(self.config.runtime)
        reuse_freed_memory()  # as the commands do
        corpus = folder / f"corpus-{batch}"
        if not corpus.exists():
            make_corpus(corpus, {"strong": batch * self.clock.lap}, seconds=10)
        torch.manual_seed(0)
        self.trunk: Any = build_trunk(self.config.model)
        run_folder = RunFolder(folder / "run", self.cluster, self.config.seed)
        self.run = RunContext.open(self.config, run_folder, load_corpus(corpus / "data.yaml"), self.trunk)
        self.clips = self.run.clips()
        self.plan = BatchPlan([(range(len(self.clips)), batch)], 0)

    def pretrain_step(self) -> float:
        settings, frames = self.config.pretrain, self.trunk.grid.frames
        posteriors = torch.randn(frames, settings.prototypes.count).mul(9).softmax(1)
        pseudo = ShardedArrays(self.folder, "pseudo")
        positions = range(len(self.clips))
        store_arrays(
            self.run.cluster, self.clips, positions, pseudo, lambda batch: posteriors.expand(len(batch.valid), -1, -1)
        )
        means = torch.randn(settings.prototypes.count, self.trunk.backbone.width)
        with frozen_blocks_once(self.run, self.trunk, self.clips.with_arrays(pseudo=pseudo), self.folder) as clips:
            return self._time(MaskedPrediction(self.trunk, means, settings, clips, self.plan))

    def finetune_step(self) -> float:
        model = add_heads(self.trunk, self.run.corpus.classes)
        return self._time(MeanTeacher(model, self.config.finetune, "full", self.clips, self.plan))

    def inference(self) -> float:
        detector = Detector([Scorer(add_heads(self.trunk, CLASSES).eval(), self.config.decode)])
        with speedups(self.config.runtime.speedups):
            return fastest(lambda: score_split(self.run, detector, "strong"), self.repeats) / len(self.clips)

    def _time(self, phase: Phase) -> float:
        fit(phase, self.cluster, callbacks=[self.clock])
        return min(self.clock.seconds) / self.batch


def peak_gigabytes() -> float:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
