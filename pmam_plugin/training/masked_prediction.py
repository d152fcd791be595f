"""Pretraining: predict the prototypes of masked frames, or the frames themselves."""

import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from pmam_plugin.config.settings import LoraSettings, PretrainSettings
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.hardware import full_precision
from pmam_plugin.kernels.compiling import compilable
from pmam_plugin.models.backbones import Backbone
from pmam_plugin.models.masking import MaskedContextNetwork
from pmam_plugin.models.pmam import PmamTrunk
from pmam_plugin.models.pooling import linear_softmax
from pmam_plugin.training.augment import Augmenter
from pmam_plugin.training.losses import (
    OBJECTIVES,
    cross_entropy,
    is_replayable,
    shares,
    similarity,
    squared_error,
    weighted_sum,
)
from pmam_plugin.training.optimiser import ParameterGroup
from pmam_plugin.training.phase import Losses, Phase

log = logging.getLogger(__name__)

MOST_EPOCHS_A_PASS = 5  # through the largest pool; on DESED it takes fewer
LARGEST_HELD_OUT_SHARE = 0.05


class PretrainingPools(NamedTuple):
    """Positions of clips."""

    pools: list[tuple[Sequence[int], int]]  # each with its clips in a step, as `BatchPlan` takes them
    held_out: list[int]


def pretraining_pools(positions: Mapping[str, Sequence[int]], settings: PretrainSettings) -> PretrainingPools:
    """Divide a batch between the splits, whose clips are at `positions`."""
    by_split = {split: share for split, share in settings.split_shares.items() if share and positions.get(split)}
    pools: list[Sequence[int]]
    if by_split:
        pools = [positions[split] for split in by_split]
        sizes = _whole_parts(settings.batch_size, list(by_split.values()))
    else:
        pools = [sorted(itertools.chain.from_iterable(positions.values()))]
        sizes = [settings.batch_size]

    largest = max(pools, key=len)
    count = min(settings.held_out_clips, int(LARGEST_HELD_OUT_SHARE * len(largest)))
    held_out = set(np.random.default_rng(0).permutation(largest)[:count].tolist())  # the same in every round and run
    kept = [[position for position in pool if position not in held_out] for pool in pools]
    return PretrainingPools([(pool, size) for pool, size in zip(kept, sizes, strict=True) if size], sorted(held_out))


def _whole_parts(total: int, proportions: Sequence[float]) -> list[int]:
    """Whole numbers that add up to `total`, in about those proportions."""
    ends = np.round(np.cumsum(proportions) / sum(proportions) * total).astype(int)
    return np.diff(ends, prepend=0).tolist()


class MaskedStep(NamedTuple):
    """One step's input. The weights are each frame's and each clip's share in a mean over the whole batch."""

    batch: Batch
    masked: Tensor  # [B,T]
    frame_weights: Tensor  # [B,T]
    clip_weight: Tensor

    @classmethod
    def of(cls, batch: Batch, masked: Tensor) -> "MaskedStep":
        """For a whole batch from `trunk.prepare`, and the frames `[B,T]` to predict."""
        frame_weights = shares(masked)
        return cls(batch, masked, frame_weights, frame_weights.new_full((), 1 / len(masked)))


def lora_layers(backbone: Backbone, blocks: int) -> set[nn.Linear]:
    """The linear layers of that many last blocks."""
    last_blocks = nn.ModuleList(backbone.layer_groups()[::-1][:blocks])
    return {module for module in last_blocks.modules() if isinstance(module, nn.Linear)}


def add_lora(backbone: Backbone, settings: LoraSettings | None) -> Callable[[], object]:
    """Freeze the backbone and adapt its `lora_layers`. Returns what merges the adapters in.

    If its last blocks have no linear layers, the whole backbone is left to learn.
    """
    if settings is None:
        return lambda: None
    adapted = lora_layers(backbone, settings.blocks)
    if adapted or not settings.blocks:
        backbone.requires_grad_(False).eval()
    if not adapted:
        return lambda: None
    import peft

    names = [name for name, module in backbone.named_modules() if module in adapted]
    config = peft.LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=names)
    model = peft.LoraModel(backbone, config, "default")
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.cast_input_dtype_enabled = False  # it would copy each input to fp32, for autocast to copy it back
    final_norm = backbone.final_norm()
    if final_norm is not None:
        final_norm.requires_grad_(True)
    return model.merge_and_unload


class MaskedPhase(Phase[MaskedStep]):
    """One round of pretraining, in which the context network fills in masked frames. It changes `trunk` in place.

    It ends with the weights of the epoch whose masked loss on the `held_out` clips is lowest, or else of the last.
    """

    settings: PretrainSettings

    def __init__(
        self,
        trunk: PmamTrunk,
        target_width: int,
        settings: PretrainSettings,
        clips: Dataset[Batch],
        plan: BatchPlan,
        held_out: Sequence[int] = (),
    ) -> None:
        super().__init__(settings, clips, plan)
        self.trunk = trunk.requires_grad_(True).train()
        self.augment = Augmenter(settings.augment, trunk.grid, trunk.front_end.per_db)
        network = MaskedContextNetwork(trunk.settings.width, trunk.grid, target_width, settings, trunk.context)
        # Only the parts that the trunk lacks are children, under the names that checkpoints have for them.
        self.mask = network.mask
        self.predictor = network.predictor
        self.predict = network.forward
        self.held_out = held_out
        if settings.steps_per_epoch is None:  # a handful of labelled clips must not cut the epochs short
            longest_pass = max(len(pool) // (size * plan.world) for pool, size in plan.pools)
            self.steps_per_epoch = max(self.steps_per_epoch, longest_pass // MOST_EPOCHS_A_PASS)
        self.best: dict[str, Any] | None = None  # the loss, the epoch and the weights

    def parameter_groups(self) -> Sequence[ParameterGroup]:
        settings = self.settings
        backbone_decay = settings.lora.weight_decay if settings.lora else None
        groups = [ParameterGroup([self.trunk.backbone], settings.backbone_rate, backbone_decay)]
        if settings.head_rate:
            outside_the_trunk = [module for module in self.children() if module is not self.trunk]
            groups.append(ParameterGroup([*outside_the_trunk, *self.trunk.pooling_modules()], settings.head_rate))
        return [*groups, ParameterGroup([self], settings.rate)]

    def draw_step(self, batch: Batch) -> MaskedStep:
        batch = self.trunk.prepare(batch, random_mel_edges=self.settings.augment.mel_edges)
        if batch.tokens is None:  # stored tokens cannot follow a shift or a mix
            batch = self.augment.shift_and_mix(batch)
        batch = self.augment.warp_and_filter(batch)
        return MaskedStep.of(batch, self.mask.draw(batch.valid))

    def on_train_batch_end(self, *_: Any) -> None:
        # Not at the epoch's end, where Lightning calls the callback that writes the checkpoint first.
        if self.held_out and self.global_step % self.steps_per_epoch == 0:
            self._keep_if_best(self.held_out_loss())

    @torch.no_grad()
    def held_out_loss(self) -> float:
        """The mean masked loss, with no augmentation and with the same masks each time."""
        modes = {module: module.training for module in self.modules()}
        self.eval()
        torch.manual_seed(self.plan.seed)  # each step seeds itself again
        size = math.ceil(self.settings.batch_size / self.runtime.accumulate)
        total = torch.zeros((), device=self.device)
        for start in range(0, len(self.held_out), size):
            positions = self.held_out[start : start + size]
            with self.trainer.precision_plugin.forward_context():
                batch = self.trunk.prepare(self.clips[positions].to(self.device))
                total += self.losses(MaskedStep.of(batch, self.mask.draw(batch.valid)))["masked"] * len(positions)
        for module, mode in modes.items():
            module.training = mode
        return float(self.trainer.strategy.reduce(total)) / len(self.held_out)  # so that all ranks choose alike

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["best_held_out"] = self.best

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.best = checkpoint.get("best_held_out")

    def on_fit_end(self) -> None:
        if self.best:
            log.info("  keeping epoch %d, with a held-out loss of %.4f", self.best["epoch"], self.best["loss"])
            self.load_state_dict(self.state_dict() | self.best["weights"])

    def _keep_if_best(self, loss: float) -> None:
        for logger in self.loggers:
            logger.log_metrics({"validation/masked": loss}, self.global_step)
        if self.best is None or loss <= self.best["loss"]:
            frozen = {name for name, parameter in self.named_parameters() if not parameter.requires_grad}
            changing = {name: value for name, value in self.state_dict().items() if name not in frozen}
            weights = {name: value.to("cpu", copy=True) for name, value in changing.items()}
            self.best = {"loss": loss, "epoch": self.current_epoch + 1, "weights": weights}


class MaskedPrediction(MaskedPhase):
    """The prototype trainer: one M-step of section III-C of the paper, with the loss of III-B (equations 3 to 5).

    Equation 5's sum is taken as a mean. `training.loop.fit` runs it, which leaves a plain trunk with LoRA merged.
    `pmam_plugin.pretrain` finds the prototypes too, and takes a dataset of waveforms.

    Args:
        trunk: What is pretrained, in place.
        means: The prototypes `[K,D]`.
        settings: The mask, the loss, the augmentation and the schedule.
        clips: A dataset that gives a `Batch`, with `pseudo[B,T,K]`, for a list of positions.
        plan: Which positions go into which step.
        held_out: Positions that are not in the plan, on which the epoch is chosen.
    """

    means: Tensor

    def __init__(
        self,
        trunk: PmamTrunk,
        means: Tensor,
        settings: PretrainSettings,
        clips: Dataset[Batch],
        plan: BatchPlan,
        held_out: Sequence[int] = (),
    ) -> None:
        super().__init__(trunk, means.shape[1], settings, clips, plan, held_out)
        self.merge_lora = add_lora(trunk.backbone, LoraSettings(blocks=0) if trunk.embedding_source else settings.lora)
        self.objective = OBJECTIVES[settings.objective]
        self.register_buffer("means", means.detach().clone())
        self.tagger = nn.Linear(trunk.backbone.width, len(means)) if trunk.settings.tagging_branch else None

    def losses(self, step: MaskedStep) -> Losses:
        batch = step.batch
        assert batch.pseudo is not None
        encoding = self.trunk(batch, adapted_blocks=self.settings.lora.blocks if self.settings.lora else 0)
        predictions = self.predict(encoding.frames, step.masked, batch.valid)
        with full_precision(predictions):
            masked = weighted_sum(self._frame_losses(predictions, batch.pseudo), step.frame_weights)
            if self.tagger is None:
                return {"loss": masked, "masked": masked}
            tags = self.tagger(encoding.summary.float()).sigmoid()
            tagging = cross_entropy(tags, self._clip_labels(batch.pseudo, batch.valid)).mean(1).sum() * step.clip_weight
        return {"loss": masked + self.settings.tagging_weight * tagging, "masked": masked, "tagging": tagging}

    def can_be_replayed(self) -> bool:
        return super().can_be_replayed() and is_replayable(self.objective)

    def on_fit_end(self) -> None:
        super().on_fit_end()
        self.merge_lora()

    @compilable
    def _frame_losses(self, predictions: Tensor, pseudo: Tensor) -> Tensor:
        return self.objective(similarity(predictions, self.means), pseudo, self.settings.temperature)

    def _clip_labels(self, pseudo: Tensor, valid: Tensor) -> Tensor:
        if self.settings.tagging_target == "presence":
            return ((pseudo * valid[..., None]).sum(1) >= 1).float()
        return linear_softmax(pseudo, valid)


class MaskedReconstruction(MaskedPhase):
    """MAT-SED's round (Cai et al., Interspeech 2024): regress the frozen backbone's own frames."""

    def __init__(
        self,
        trunk: PmamTrunk,
        settings: PretrainSettings,
        clips: Dataset[Batch],
        plan: BatchPlan,
        held_out: Sequence[int] = (),
    ) -> None:
        super().__init__(trunk, trunk.backbone.width, settings, clips, plan, held_out)
        for maker_of_targets in (trunk.backbone, trunk.encoder.norm):
            maker_of_targets.requires_grad_(False).eval()

    def losses(self, step: MaskedStep) -> Losses:
        encoder = self.trunk.encoder
        features = self.trunk.backbone_features(step.batch)
        predictions = self.predict(encoder(step.batch.mel, features), step.masked, step.batch.valid)
        errors = squared_error(predictions.float(), encoder.averaged_frames(features).float())
        masked = weighted_sum(errors.mean(2), step.frame_weights)
        return {"loss": masked, "masked": masked}
