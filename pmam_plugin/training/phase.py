"""What pretraining and fine-tuning share: batches, seeds, the optimiser's step and its schedule."""

import functools
import logging
import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Generic, TypeVar

import lightning
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset

from pmam_plugin.config.runtime import RuntimeSettings
from pmam_plugin.config.settings import PhaseSettings, PretrainSettings
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.sampling import BatchPlan, loader
from pmam_plugin.errors import TrainingError
from pmam_plugin.hardware import explaining_memory, full_precision, runs_triton
from pmam_plugin.kernels.compiling import compiling
from pmam_plugin.kernels.cuda_graph import Losses, Replay, allows_cuda_graph
from pmam_plugin.kernels.switch import is_on
from pmam_plugin.training.optimiser import ParameterGroup, adamw
from pmam_plugin.training.schedules import learning_rate_factor

log = logging.getLogger(__name__)

Step = TypeVar("Step", bound=tuple)

STEPS_UNREAD = 20  # reading a loss means waiting for the GPU, which then idles until the next step is queued
STEPS_WORTH_COMPILING = 3000


class Phase(lightning.LightningModule, Generic[Step]):
    """One stretch of training. A subclass defines `parameter_groups`, `draw_step` and `losses`.

    Everything random in a step follows from the seed, the step and the rank.
    """

    def __init__(self, settings: PhaseSettings, clips: Dataset[Batch], plan: BatchPlan) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.settings = settings
        self.clips = clips
        self.plan = plan
        self.steps_per_epoch = settings.steps_per_epoch or plan.steps_per_epoch()
        self.runtime = RuntimeSettings()  # `fit` sets it and the workers
        self.workers = 0
        self.compiles = False
        self.replay: Replay | None = None
        self.unread: list[Losses] = []
        self.figures: dict[str, float] = {}  # the loss terms that were read last

    def parameter_groups(self) -> Sequence[ParameterGroup]:
        """What learns, with its peak learning rates."""
        raise NotImplementedError

    def draw_step(self, batch: Batch) -> Step:
        """A named tuple of the augmented batch, and then whatever else changes from step to step.

        Each of its tensors has a row for each clip or no axis at all, and keeps its shape from step to step. So a step
        can be split into parts, and replayed.
        """
        raise NotImplementedError

    def losses(self, step: Step) -> Losses:
        """What these rows of a step add to each of the whole batch's loss terms. `loss` is minimised."""
        raise NotImplementedError

    def training_step(self, batch: Batch) -> None:
        """Seed, set the learning rates, draw the step, backpropagate its losses, and update the weights."""
        seeds = np.random.SeedSequence([self.plan.seed, self.global_step, self.plan.rank])
        torch.manual_seed(seeds.generate_state(1)[0])
        optimiser: Any = self.optimizers()
        factor = learning_rate_factor((self.global_step + 1) / self.steps_per_epoch, self.settings)
        for group in optimiser.param_groups:
            group["lr"] = group["peak_lr"] * factor

        with explaining_memory(self._advice_on_memory(len(batch.valid))):
            step = self.draw_step(batch)
            self.unread.append(self.replay(step) if self.replay else self.backpropagate(step))
            optimiser.step()

        optimiser.zero_grad()
        self._share_batch_statistics()
        if len(self.unread) == STEPS_UNREAD or self.global_step % self.steps_per_epoch == 0:
            self._read_losses(factor)

    def backpropagate(self, step: Step) -> Losses:
        """Fill the gradients, from `runtime.accumulate` parts of the step in turn, and return the loss terms."""
        clips = len(step[0].valid)
        size = math.ceil(clips / self.runtime.accumulate)
        totals: Losses = {}
        with compiling() if self.compiles else nullcontext():
            for start in range(0, clips, size):
                terms = self.losses(_rows(step, slice(start, start + size)))
                with full_precision(terms["loss"]):
                    self.manual_backward(terms["loss"])
                totals = {name: totals.get(name, 0) + value.detach() for name, value in terms.items()}
        return totals

    def can_be_replayed(self) -> bool:
        """Whether a CUDA graph may stand in for `losses`."""
        return allows_cuda_graph(self)

    def on_train_start(self) -> None:
        runtime = self.runtime
        is_long = self.settings.epochs * self.steps_per_epoch >= STEPS_WORTH_COMPILING
        is_known_to_gain = is_long and isinstance(self.settings, PretrainSettings)  # no card has timed fine-tuning
        wants_compiling = is_known_to_gain if runtime.compile is None else runtime.compile
        self.compiles = wants_compiling and runs_triton(self.device)
        if runtime.cuda_graph and is_on("cuda_graph") and self.device.type == "cuda" and self.plan.world == 1:
            if self.can_be_replayed():
                self.replay = Replay(self.backpropagate, self)
            else:
                log.info("  This network has hooks or parts from another package, so it trains without a CUDA graph.")

    def on_train_end(self) -> None:
        self.replay = None  # and with it the memory of a whole step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Lightning leaves a fused optimiser to unscale fp16 gradients, which would be too late to clip them.
        fused = not (self.settings.max_gradient_norm and self._trainer and self.trainer.precision == "16-mixed")
        return adamw(self.parameter_groups(), self.settings.weight_decay, fused=fused)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.settings.max_gradient_norm:
            nn.utils.clip_grad_norm_(self.parameters(), self.settings.max_gradient_norm)

    def train_dataloader(self) -> DataLoader[Batch]:
        steps = range(self.global_step, self.global_step + self.steps_per_epoch)
        return loader(self.clips, self.plan.batches(steps), self.workers, self.device)

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        if device.type != "cuda":
            return batch
        copying = _copying_stream(device)
        with torch.cuda.stream(copying):  # while the step before is still running
            batch = batch.to(device)
        torch.cuda.current_stream().wait_stream(copying)
        for field in batch:
            if field is not None:
                field.record_stream(torch.cuda.current_stream())
        return batch

    def _advice_on_memory(self, clips: int) -> str:
        if self.runtime.accumulate >= clips:
            return "With this runtime.accumulate, clips go through one at a time already. Take a smaller model."
        parts = min(2 * self.runtime.accumulate, clips)
        return f"Run again with runtime.accumulate={parts}, which takes each step's {clips} clips in {parts} parts."

    def _read_losses(self, learning_rate_factor: float) -> None:
        """An epoch ends with this, so weights that a bad step has spoiled are never saved."""
        values = iter(torch.stack([value for terms in self.unread for value in terms.values()]).tolist())
        for step, terms in enumerate(self.unread, self.global_step - len(self.unread) + 1):
            self.figures = {name: next(values) for name in terms}
            broken = [name for name, value in self.figures.items() if not math.isfinite(value)]
            if broken:
                raise TrainingError(
                    f"The loss is not finite at step {step} ({', '.join(broken)}). "
                    "Lower the learning rates, or try runtime.precision=fp32."
                )
        self.unread.clear()
        figures = self.figures | {"rate_factor": learning_rate_factor}
        for logger in self.loggers:
            logger.log_metrics({f"train/{name}": value for name, value in figures.items()}, self.global_step)

    def _share_batch_statistics(self) -> None:
        """Each rank sees other clips, so their running statistics would drift apart."""
        if self.plan.world == 1:
            return
        for module in self.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training:
                for statistic in (module.running_mean, module.running_var):
                    if statistic is not None:
                        statistic.copy_(self.trainer.strategy.reduce(statistic, reduce_op="mean"))


def _rows(step: Step, rows: slice) -> Step:
    return tree_map_only(Tensor, lambda tensor: tensor[rows] if tensor.ndim else tensor, step)


@functools.cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
