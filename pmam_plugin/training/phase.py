"""What pretraining and fine-tuning share: batches, seeds, the optimiser's step and its schedule."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import lightning
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from pmam_plugin.config.settings import PhaseSettings
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.sampling import BatchPlan, loader
from pmam_plugin.errors import TrainingError
from pmam_plugin.hardware import full_precision
from pmam_plugin.kernels.compiling import compiling
from pmam_plugin.kernels.cuda_graph import Inputs, Replay
from pmam_plugin.training.schedules import rate_factor

RateGroups = Iterable[tuple[Iterable[nn.Parameter], float]]
STEPS_UNREAD = 20  # reading a loss means waiting for the GPU, which then idles until the next step is queued


def adamw(rate_groups: RateGroups, weight_decay: float, *, fused: bool = True) -> torch.optim.AdamW:
    """A parameter takes the first rate that names it, as `peak_lr`. Frozen ones are skipped."""
    groups: list[dict[str, Any]] = []
    taken: set[nn.Parameter] = set()
    for parameters, rate in rate_groups:
        if fresh := [parameter for parameter in parameters if parameter.requires_grad and parameter not in taken]:
            groups.append({"params": fresh, "lr": rate, "peak_lr": rate})
            taken.update(fresh)
    return torch.optim.AdamW(groups, weight_decay=weight_decay, fused=fused)


@functools.cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Phase(lightning.LightningModule):
    """One stretch of training. Everything random in a step follows from the seed, the step and the rank."""

    def __init__(self, settings: PhaseSettings, clips: Dataset[Batch], plan: BatchPlan) -> None:
        super().__init__()
        self.settings, self.clips, self.plan = settings, clips, plan
        self.steps_per_epoch = settings.steps_per_epoch or plan.steps_per_epoch()
        self.accumulate, self.workers, self.compiles = 1, 0, False
        self.automatic_optimization = False
        self.replay: Replay | None = None
        self.unread: list[dict[str, Tensor]] = []
        self.figures: dict[str, float] = {}  # the loss terms that were read last

    def rate_groups(self) -> RateGroups:
        """Parameters with their peak rates."""
        raise NotImplementedError

    def inputs(self, batch: Batch) -> Inputs:
        """The augmented batch, then whatever else changes from step to step, in tensors of unchanging shapes."""
        raise NotImplementedError

    def losses(self, inputs: Inputs, parts: list[slice]) -> Iterator[dict[str, Tensor]]:
        """For each part of the batch, its share of the whole batch's loss terms, `loss` among them."""
        raise NotImplementedError

    @property
    def epochs_done(self) -> float:
        return self.global_step / self.steps_per_epoch

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Lightning leaves a fused optimiser to unscale fp16 gradients, which would be too late to clip them.
        fused = not (self.settings.max_gradient_norm and self._trainer and self.trainer.precision == "16-mixed")
        return adamw(self.rate_groups(), self.settings.weight_decay, fused=fused)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.settings.max_gradient_norm:
            nn.utils.clip_grad_norm_(self.parameters(), self.settings.max_gradient_norm)

    def train_dataloader(self) -> DataLoader[Batch]:
        steps = range(self.global_step, self.global_step + self.steps_per_epoch)
        return loader(self.clips, self.plan.batches(steps), self.workers, self.device)

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        if device.type != "cuda":
            return batch
        with torch.cuda.stream(copying := _copying_stream(device)):  # while the step before is still running
            batch = batch.to(device)
        torch.cuda.current_stream().wait_stream(copying)
        for field in batch:
            if field is not None:
                field.record_stream(torch.cuda.current_stream())
        return batch

    def training_step(self, batch: Batch) -> None:
        torch.manual_seed(
            np.random.SeedSequence([self.plan.seed, self.global_step, self.plan.rank]).generate_state(1)[0]
        )
        optimizer: Any = self.optimizers()
        factor = rate_factor((self.global_step + 1) / self.steps_per_epoch, self.settings)
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor

        self.unread.append((self.replay or self.backpropagate)(self.inputs(batch)))
        optimizer.step()
        if not (self.replay and self.replay.graph):
            optimizer.zero_grad()
        self._share_batch_statistics()
        if len(self.unread) == STEPS_UNREAD or self.global_step % self.steps_per_epoch == 0:
            self._read_losses(factor)

    def backpropagate(self, inputs: Inputs) -> dict[str, Tensor]:
        """Fills the gradients, and returns the loss terms."""
        audio = inputs[0].audio
        size = -(-len(audio) // self.accumulate)
        totals: dict[str, Tensor] = {}
        with compiling() if self.compiles else nullcontext():
            for terms in self.losses(inputs, [slice(row, row + size) for row in range(0, len(audio), size)]):
                with full_precision(audio):
                    self.manual_backward(terms["loss"])
                totals = {name: totals.get(name, 0) + value.detach() for name, value in terms.items()}
        return totals

    def on_train_end(self) -> None:
        self.replay = None  # and with it the memory of a whole step
        self.zero_grad()

    def _read_losses(self, factor: float) -> None:
        """An epoch ends with this, so weights that a bad step has spoiled are never saved."""
        values = iter(torch.stack([value for terms in self.unread for value in terms.values()]).tolist())
        for step, terms in enumerate(self.unread, self.global_step - len(self.unread) + 1):
            self.figures = {name: next(values) for name in terms}
            if broken := [name for name, value in self.figures.items() if not np.isfinite(value)]:
                raise TrainingError(
                    f"The loss is not finite at step {step} ({', '.join(broken)}). "
                    "Lower the learning rates, or try runtime.precision=fp32."
                )
        self.unread.clear()
        if self.logger:
            logged = {f"train/{name}": value for name, value in (self.figures | {"rate_factor": factor}).items()}
            self.logger.log_metrics(logged, self.global_step)

    def _share_batch_statistics(self) -> None:
        """Each rank sees other clips, so their running statistics would drift apart."""
        if self.plan.world > 1:
            norms = [m for m in self.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training]
            for statistic in (s for norm in norms for s in (norm.running_mean, norm.running_var) if s is not None):
                statistic.copy_(self.trainer.strategy.reduce(statistic, reduce_op="mean"))
