"""The settings of pretraining and fine-tuning. The defaults are the paper's; lengths are in seconds."""

from collections.abc import Collection
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pmam_plugin.config.base import Settings, Share


class AugmentSettings(Settings):
    shift: NonNegativeFloat = 0.9  # standard deviation of the circular time shift
    mixup: Share = 0.5  # share of the batches
    mixup_beta: tuple[PositiveFloat, PositiveFloat] = (10, 0.5)
    mixup_domain: Literal["log", "amplitude"] = "log"
    mixup_unlabelled: bool = True
    filter_shape: Literal["step", "linear"] = "step"
    filter_db: NonNegativeFloat = 13.0
    filter_bands: tuple[PositiveInt, PositiveInt] = (2, 4)
    filter_min_bins: PositiveInt = 4
    warp: Annotated[float, Field(ge=0, le=0.3)] = 0.02  # largest displacement, as a share of the frequency axis

    @model_validator(mode="after")
    def _bands_are_a_range(self) -> Self:
        if self.filter_bands[0] > self.filter_bands[1]:
            raise ValueError("filter_bands is [fewest, most]")
        return self


class PrototypeSettings(Settings):
    name: str = "gmm"
    count: Annotated[int, Field(ge=2)] = 30
    sample_frames: PositiveInt = 200_000
    pca: PositiveInt | None = None
    max_iterations: PositiveInt = 100


class MaskSettings(Settings):
    ratio: Annotated[float, Field(ge=0, lt=1)] = 0.75  # 0 masks nothing and puts the loss on every frame
    block: PositiveFloat = 0.1
    random_share: Share = 0.0  # of the masked frames, those that get another frame instead of the token
    kept_share: Share = 0.0  # and those that stay as they are

    @model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if self.random_share + self.kept_share > 1:
            raise ValueError("random_share and kept_share add up to more than 1")
        return self


class LoraSettings(Settings):
    blocks: NonNegativeInt = 4  # counted from the last; 0 freezes the backbone
    rank: PositiveInt = 8
    alpha: PositiveFloat = 1.0


class PhaseSettings(Settings):
    """One stretch of training under one optimiser."""

    epochs: NonNegativeInt = 30
    steps_per_epoch: PositiveInt | None = None  # None takes it from the data
    warmup_epochs: NonNegativeFloat = 0
    warmup: Literal["linear", "sigmoid"] = "linear"
    decay_epochs: NonNegativeFloat = 0
    decay: Literal["gaussian", "cosine"] = "gaussian"
    rate: PositiveFloat = 2e-4
    weight_decay: NonNegativeFloat = 1e-4
    max_gradient_norm: PositiveFloat | None = None


class PretrainSettings(PhaseSettings):
    iterations: NonNegativeInt = 2
    epochs: PositiveInt = 30
    decay_epochs: NonNegativeFloat = 20
    backbone_rate: PositiveFloat = 1e-5
    batch_size: PositiveInt = 18
    target: Literal["prototypes", "frames"] = "prototypes"  # `frames` reconstructs the frozen backbone's features
    prototypes: PrototypeSettings = PrototypeSettings()
    mask: MaskSettings = MaskSettings()
    lora: LoraSettings | None = LoraSettings()  # None trains the whole backbone
    cache_frozen: bool = False  # store the frozen blocks' output; turns shift and mixup off
    predictor_layers: Literal[1, 2] = 1
    objective: str = "prototype_bce"
    temperature: PositiveFloat = 0.1
    tagging_weight: NonNegativeFloat = 0.1
    augment: AugmentSettings = AugmentSettings()


class HeadPhaseSettings(PhaseSettings):
    epochs: NonNegativeInt = 15
    consistency: NonNegativeFloat = 2
    ramp: Literal["linear", "sigmoid"] = "linear"
    ramp_epochs: NonNegativeFloat = 8


class FullPhaseSettings(HeadPhaseSettings):
    epochs: NonNegativeInt = 30
    warmup_epochs: NonNegativeFloat = 1
    decay_epochs: NonNegativeFloat = 15
    consistency: NonNegativeFloat = 40
    ramp: Literal["linear", "sigmoid"] = "sigmoid"
    ramp_epochs: NonNegativeFloat = 15
    classifier_rate: PositiveFloat = 2e-4
    backbone_rate: NonNegativeFloat = 1e-5  # 0 freezes the backbone
    top_blocks: NonNegativeInt = 4
    top_blocks_factor: PositiveFloat = 1  # multiplies the rate of the backbone's last blocks


class BatchSettings(Settings):
    """Clips from each split in one step on one device."""

    strong: NonNegativeInt = 4
    synth: NonNegativeInt = 2
    weak: NonNegativeInt = 6
    unlabeled: NonNegativeInt = 6
    maestro: NonNegativeInt = 4  # not in the paper; about the baseline's fifth of a batch

    def for_splits(self, present: Collection[str]) -> dict[str, int]:
        """The share of an absent `strong` or `synth` goes to the other, or else to `weak`."""
        sizes = {split: size for split, size in self if size and split in present}
        if heir := next((split for split in ("strong", "synth", "weak") if split in sizes), None):
            sizes[heir] += sum(getattr(self, split) for split in ("strong", "synth") if split not in present)
        return sizes


class FinetuneSettings(Settings):
    batch: BatchSettings = BatchSettings()
    head: HeadPhaseSettings = HeadPhaseSettings()
    full: FullPhaseSettings = FullPhaseSettings()
    ema: Share = 0.999
    teacher_dropout: bool = False
    weak_weight: NonNegativeFloat = 0.5
    weak_from_strong: bool = True  # strongly labelled clips count in the clip-level losses too
    weak_consistency_weight: NonNegativeFloat = 0.5
    tagging_weight: NonNegativeFloat = 2
    augment: AugmentSettings = AugmentSettings()
    two_stage: bool = False  # first train a tagger, which gives the unlabelled clips weak labels
    self_training: bool = False  # train again, with the first model's frame scores as labels where there are none
    validate_every: PositiveInt = 1  # epochs; the last epoch is always validated

    @model_validator(mode="after")
    def _something_trains(self) -> Self:
        if not self.head.epochs + self.full.epochs:
            raise ValueError("head.epochs and full.epochs are both 0, which would leave the classifier untrained")
        return self
