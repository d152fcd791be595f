"""Semi-supervised fine-tuning with a mean teacher."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from pmam_plugin.config.settings import FinetuneSettings, HeadPhaseSettings
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.hardware import full_precision
from pmam_plugin.kernels.cuda_graph import Inputs
from pmam_plugin.models.network import Network, Output
from pmam_plugin.training.augment import Augmenter
from pmam_plugin.training.losses import cross_entropy, shares, squared_error, weighted_sum
from pmam_plugin.training.phase import Phase, RateGroups
from pmam_plugin.training.schedules import consistency_weight

PhaseName = Literal["head", "full"]


def choose_trainable(model: Network, settings: FinetuneSettings, phase: PhaseName) -> RateGroups:
    """Freeze what this phase leaves alone, statistics and dropout included, and give the rest their rates."""
    model.requires_grad_(True).train()
    trunk, full = model.trunk, settings.full
    if phase == "head":
        trunk.requires_grad_(False).eval()
        return [(list(model.heads.parameters()), settings.head.rate)]
    trunk.hold_pretrained()
    if not full.backbone_rate:
        trunk.backbone.requires_grad_(False).eval()
    top = trunk.backbone.layer_groups()[::-1][: full.top_blocks]
    return [
        ([parameter for block in top for parameter in block.parameters()], full.backbone_rate * full.top_blocks_factor),
        (list(trunk.backbone.parameters()), full.backbone_rate),
        (list(trunk.parameters()), full.rate),
        (list(model.heads.parameters()), full.classifier_rate),
    ]


def _by_output(
    loss: Callable[[Tensor, Tensor], Tensor], output: Output, target: Output, by_frame: Tensor, by_clip: Tensor
) -> dict[str, Tensor]:
    terms = {
        "strong": weighted_sum(loss(output.frames, target.frames), by_frame),
        "weak": weighted_sum(loss(output.clip, target.clip), by_clip),
        "tagging": by_clip.new_zeros(()),
    }
    if output.tags is not None and target.tags is not None:
        terms["tagging"] = weighted_sum(loss(output.tags, target.tags), by_clip)
    return terms


class MeanTeacher(Phase):
    """The teacher is a moving average of the student, and hears the same sounds coloured differently."""

    settings: HeadPhaseSettings

    def __init__(
        self, model: Network, settings: FinetuneSettings, phase: PhaseName, clips: Dataset[Batch], plan: BatchPlan
    ) -> None:
        super().__init__(getattr(settings, phase), clips, plan)
        self.finetune = settings
        self.groups = choose_trainable(model, settings, phase)
        self.student = model
        frozen = {id(parameter): parameter for parameter in model.parameters() if not parameter.requires_grad}
        self.teacher = copy.deepcopy(model, memo=frozen).requires_grad_(False).eval()  # what is frozen is shared
        for module in self.teacher.modules():
            if isinstance(module, nn.Dropout):
                module.train(settings.teacher_dropout)
        self.augment = Augmenter(settings.augment, model.trunk.grid, model.trunk.front_end.per_db)

    def rate_groups(self) -> RateGroups:
        return self.groups

    def inputs(self, batch: Batch) -> Inputs:
        mel, batch = self.student.trunk.inputs(batch)
        agreement = mel.new_full((), consistency_weight(self.epochs_done, self.settings))
        with full_precision(mel):
            mel, batch = self.augment.rearrange(mel, batch)
            return batch, [self.augment.recolour(mel), self.augment.recolour(mel), agreement]

    def losses(self, inputs: Inputs, parts: list[slice]) -> Iterator[dict[str, Tensor]]:
        settings = self.finetune
        batch, (student_mel, teacher_mel, agreement) = inputs
        cells = batch.valid[..., None] & batch.class_mask[:, None]
        weakly_labelled = batch.has_weak if settings.weak_from_strong else batch.has_weak & ~batch.has_strong
        strong_weights, frame_weights = shares(cells & batch.has_strong[:, None, None]), shares(cells)
        weak_weights, clip_weights = shares(batch.class_mask & weakly_labelled[:, None]), shares(batch.class_mask)
        for rows in parts:
            part = batch.rows(rows)
            with torch.no_grad():
                target = self.teacher(teacher_mel[rows], part, as_teacher=True) if self.settings.consistency else None
            output = self.student(student_mel[rows], part)
            terms = _by_output(
                cross_entropy,
                output,
                Output(part.strong, part.weak, part.weak),
                strong_weights[rows],
                weak_weights[rows],
            )
            loss = terms["strong"] + settings.weak_weight * terms["weak"] + settings.tagging_weight * terms["tagging"]
            if target is not None:
                gaps = _by_output(squared_error, output, target, frame_weights[rows], clip_weights[rows])
                terms["consistency"] = (
                    gaps["strong"]
                    + settings.weak_consistency_weight * gaps["weak"]
                    + settings.tagging_weight * gaps["tagging"]
                )
                loss = loss + agreement * terms["consistency"]
            yield {"loss": loss, **terms}

    @torch.no_grad()
    def on_train_batch_end(self, *_: Any) -> None:
        """A plain average at first, so that the teacher soon forgets its starting point."""
        student, teacher = (model.state_dict(keep_vars=True) for model in (self.student, self.teacher))
        moving = [name for name, value in teacher.items() if value is not student[name] and value.is_floating_point()]
        step = max(1 / self.global_step, 1 - self.finetune.ema)
        torch._foreach_lerp_([teacher[name] for name in moving], [student[name] for name in moving], step)
