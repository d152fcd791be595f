"""Semi-supervised fine-tuning with a mean teacher."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from pmam_plugin.config.settings import FinetuneSettings, FullPhaseSettings, HeadPhaseSettings
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.models.backbones import Backbone
from pmam_plugin.models.network import Network, Output
from pmam_plugin.training.augment import Augmenter
from pmam_plugin.training.losses import FINETUNE_LOSSES, is_replayable, shares, squared_error, weak_loss, weighted_sum
from pmam_plugin.training.optimiser import ParameterGroup
from pmam_plugin.training.phase import Losses, Phase
from pmam_plugin.training.schedules import consistency_weight

PhaseName = Literal["head", "full"]


class LossWeights(NamedTuple):
    """Each cell's share in the mean of a loss over the whole batch."""

    strong: Tensor  # [B,T,C]
    weak: Tensor  # [B,C]
    frame_consistency: Tensor  # [B,T,C]
    clip_consistency: Tensor  # [B,C]


class TeacherStep(NamedTuple):
    """One step's input."""

    batch: Batch  # with the student's augmentation
    teacher_mel: Tensor | None
    weights: LossWeights
    consistency_weight: Tensor


def loss_weights(batch: Batch, settings: FinetuneSettings) -> LossWeights:
    """Padding, classes that a clip's dataset does not annotate, and what was not judged count for nothing."""
    cells = batch.valid[..., None] & batch.class_mask[:, None]
    labelled_cells = cells & batch.has_frame_targets[:, None, None]
    weakly_labelled = batch.has_weak if settings.weak_from_strong else batch.has_weak & ~batch.has_strong
    return LossWeights(
        strong=shares(labelled_cells if batch.judged is None else labelled_cells * batch.judged),
        weak=shares(batch.weak_is_known & weakly_labelled[:, None]),
        frame_consistency=shares(cells),
        clip_consistency=shares(batch.class_mask),
    )


def mean_teacher_losses(
    student: Output, teacher: Output | None, step: TeacherStep, settings: FinetuneSettings
) -> Losses:
    """The supervised losses and, if there is a `teacher`, the consistency losses."""
    batch = step.batch
    weights = step.weights
    nothing = weights.weak.new_zeros(())
    loss = FINETUNE_LOSSES[settings.loss]
    strong = weighted_sum(loss(student.frames, batch.strong), weights.strong)
    weak = weighted_sum(weak_loss(student.clip, batch, loss), weights.weak)
    tagging = nothing if student.tags is None else weighted_sum(weak_loss(student.tags, batch, loss), weights.weak)
    supervised = strong + settings.weak_weight * weak + settings.tagging_weight * tagging
    terms = {"strong": strong, "weak": weak, "tagging": tagging}
    if teacher is None:
        return {"loss": supervised, **terms}

    clip_target = teacher.clip
    if settings.weak_consistency_target == "tagging" and teacher.tags is not None:
        clip_target = teacher.tags
    frames = weighted_sum(squared_error(student.frames, teacher.frames), weights.frame_consistency)
    clips = weighted_sum(squared_error(student.clip, clip_target), weights.clip_consistency)
    tags = nothing
    if student.tags is not None and teacher.tags is not None:
        tags = weighted_sum(squared_error(student.tags, teacher.tags), weights.clip_consistency)
    consistency = frames + settings.weak_consistency_weight * clips + settings.tagging_weight * tags
    terms |= {"frame_consistency": frames, "clip_consistency": clips, "tag_consistency": tags}
    return {"loss": supervised + step.consistency_weight * consistency, "consistency": consistency, **terms}


def choose_trainable(model: Network, settings: FinetuneSettings, phase: PhaseName) -> list[ParameterGroup]:
    """Freeze what this phase leaves alone, and give the rest their learning rates."""
    model.requires_grad_(True).train()
    trunk = model.trunk
    pooling = trunk.pooling_modules() if settings.classifiers_include_pooling else []
    if phase == "head":
        trunk.requires_grad_(False).train(settings.training_mode)
        trunk.backbone.eval()
        for module in pooling:
            module.requires_grad_(True)
        return [ParameterGroup([*pooling, model.heads], settings.head.rate)]

    trunk.hold_pretrained()
    if not settings.full.backbone_rate:
        trunk.backbone.requires_grad_(False).eval()
    return [
        *_backbone_groups(trunk.backbone, settings.full),
        ParameterGroup(pooling, settings.full.classifier_rate),
        ParameterGroup([trunk], settings.full.rate),
        ParameterGroup([model.heads], settings.full.classifier_rate),
    ]


def _backbone_groups(backbone: Backbone, settings: FullPhaseSettings) -> list[ParameterGroup]:
    """From the last block down. Blocks with one learning rate are one group."""
    blocks = backbone.layer_groups()[::-1]
    final_norm = backbone.final_norm()
    factors = [
        settings.layer_decay**depth * (settings.top_blocks_factor if depth < settings.top_blocks else 1)
        for depth in range(len(blocks))
    ]
    groups = []
    if blocks and final_norm is not None:
        groups.append(ParameterGroup([final_norm], settings.backbone_rate * factors[0]))
    if settings.layer_decay == 1:
        top_rate = settings.backbone_rate * settings.top_blocks_factor
        groups.append(ParameterGroup(blocks[: settings.top_blocks], top_rate))
    else:
        for block, factor in zip(blocks, factors, strict=True):
            groups.append(ParameterGroup([block], settings.backbone_rate * factor))
    return [*groups, ParameterGroup([backbone], settings.backbone_rate * settings.layer_decay ** len(blocks))]


class MeanTeacher(Phase[TeacherStep]):
    """Semi-supervised fine-tuning (section III-D of the paper), with Tarvainen and Valpola's mean teacher (2017).

    The teacher is a moving average of the student, and gets the same sounds with other frequency augmentations.
    `training.loop.fit` runs one phase.

    Args:
        model: The student, which is changed in place.
        settings: The losses, the augmentation and both phases' schedules.
        phase: `head` trains the classifiers alone, and `full` the whole model.
        clips: A dataset that gives a `Batch` for a list of positions.
        plan: Which positions go into which step.
    """

    settings: HeadPhaseSettings

    def __init__(
        self, model: Network, settings: FinetuneSettings, phase: PhaseName, clips: Dataset[Batch], plan: BatchPlan
    ) -> None:
        super().__init__(getattr(settings, phase), clips, plan)
        self.finetune = settings
        self.phase_name = phase
        self.groups = choose_trainable(model, settings, phase)
        self.student = model
        frozen = {id(parameter): parameter for parameter in model.parameters() if not parameter.requires_grad}
        self.teacher = copy.deepcopy(model, memo=frozen).requires_grad_(False)  # what is frozen is shared
        if not settings.training_mode:
            for module in self.teacher.modules():
                module.training = settings.teacher_dropout and isinstance(module, nn.Dropout)
        self.augment = Augmenter(settings.augment, model.trunk.grid, model.trunk.front_end.per_db)

    def parameter_groups(self) -> Sequence[ParameterGroup]:
        return self.groups

    def draw_step(self, batch: Batch) -> TeacherStep:
        batch = self.student.trunk.prepare(batch, random_mel_edges=self.finetune.augment.mel_edges)
        batch = self.augment.shift_and_mix(batch)
        for_student = self.augment.warp_and_filter(batch)
        teacher_mel = self.augment.warp_and_filter(batch).mel if self.settings.consistency else None
        weight = batch.strong.new_full((), consistency_weight(self.global_step / self.steps_per_epoch, self.settings))
        return TeacherStep(for_student, teacher_mel, loss_weights(batch, self.finetune), weight)

    def losses(self, step: TeacherStep) -> Losses:
        target = None
        if self.settings.consistency:
            with torch.no_grad(), self.local_windows_of_this_phase(self.teacher):
                target = self.teacher(step.batch._replace(mel=step.teacher_mel), as_teacher=True)
        return mean_teacher_losses(self.student(step.batch), target, step, self.finetune)

    def can_be_replayed(self) -> bool:
        return super().can_be_replayed() and is_replayable(FINETUNE_LOSSES[self.finetune.loss])

    @torch.no_grad()
    def on_train_batch_end(self, *_: Any) -> None:
        """Move the teacher towards the student: by a plain average at first, so that it soon forgets its start."""
        student = self.student.state_dict(keep_vars=True)
        teacher = self.teacher.state_dict(keep_vars=True)
        averaged = dict(self.teacher.named_parameters()) if self.finetune.training_mode else teacher
        moving = [name for name, value in averaged.items() if value is not student[name] and value.is_floating_point()]
        share = max(1 / self.global_step, 1 - self.finetune.ema)
        torch._foreach_lerp_([teacher[name] for name in moving], [student[name] for name in moving], share)

    def local_windows_of_this_phase(self, model: Network) -> AbstractContextManager[None]:
        """The head phase has no local windows, for the teacher or in validation."""
        return model.without_local_windows() if self.phase_name == "head" else nullcontext()
