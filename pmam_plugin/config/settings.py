"""The settings of pretraining and fine-tuning. Lengths are in seconds.

A stored run that lacks a setting takes its default, so a default must never change. The presets hold the recipes.
"""

from collections.abc import Collection
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pmam_plugin.config.common import Settings, Share

TrainingSplit = Literal["strong", "synth", "weak", "unlabeled", "maestro"]
LARGEST_FULL_SINE_WARP = 0.15  # from 1/(2 pi) on, bands would change places


class AugmentSettings(Settings):
    """Augmentation of the spectrogram. Targets are shifted and mixed with it."""

    shift: NonNegativeFloat = 0.9
    """The standard deviation of the circular time shift."""
    mixup: Share = 0.5
    """The share of the batches that get mixup."""
    mixup_beta: tuple[PositiveFloat, PositiveFloat] = (10, 0.5)
    """The parameters of the beta distribution that mixup's ratio is drawn from."""
    mixup_domain: Literal["log", "amplitude"] = "log"
    """Whether mixup blends log-mel values or amplitudes."""
    mixup_unlabelled: bool = True
    """Whether unlabelled clips are mixed too."""
    mixup_pairing: Literal["alike", "groups", "batch"] = "alike"
    """`alike` gives each clip another with the same kind of labels. `groups` permutes each kind, with a ratio of its
    own. `batch` permutes the whole batch, and is for pretraining only."""
    filter_shape: Literal["step", "linear"] = "step"
    """Whether FilterAugment's gain is constant or linear within a band."""
    filter_db: NonNegativeFloat = 13.0
    """FilterAugment's largest gain or loss, in decibels. 0 turns it off."""
    filter_bands: tuple[PositiveInt, PositiveInt] = (2, 4)
    """The fewest and the most bands of FilterAugment."""
    filter_min_bins: PositiveInt = 4
    """The narrowest band of FilterAugment, in mel bins."""
    warp: Annotated[float, Field(ge=0, le=0.3)] = 0.02
    """The frequency warp's largest displacement, as a share of the frequency axis."""
    warp_shape: Literal["half_sine", "full_sine"] = "half_sine"
    """`half_sine` bends each clip in its own way. `full_sine` has a random phase, and serves a whole batch."""
    mel_edges: bool = False
    """Draw the edges of the filterbank anew for each batch, as PaSST's training does. Only its front end has this."""

    @model_validator(mode="after")
    def _values_fit(self) -> Self:
        if self.filter_bands[0] > self.filter_bands[1]:
            raise ValueError("filter_bands is [fewest, most]")
        if self.warp_shape == "full_sine" and self.warp > LARGEST_FULL_SINE_WARP:
            raise ValueError(f"a full_sine warp is at most {LARGEST_FULL_SINE_WARP}")
        return self


class PrototypeSettings(Settings):
    """The clustering that gives the pseudo labels."""

    name: str = "gmm"
    """`gmm`, `kmeans`, or a plugin's."""
    count: Annotated[int, Field(ge=2)] = 30
    """The number of prototypes."""
    sample_frames: PositiveInt = 200_000
    """The most frames that the prototypes are fitted to."""
    pca: PositiveInt | None = None
    """Cluster only this many principal components. Null clusters the frames as they are."""
    max_iterations: PositiveInt = 100
    """The most iterations of EM or k-means."""


class MaskSettings(Settings):
    """Which frames are hidden from the context network."""

    ratio: Annotated[float, Field(ge=0, lt=1)] = 0.75
    """The share of each clip's blocks that is masked. 0 masks nothing, and puts the loss on every frame."""
    block: PositiveFloat = 0.1
    """The length of a block."""
    random_share: Share = 0.0
    """The share of the masked frames that get a random frame of the batch instead of the mask token."""
    kept_share: Share = 0.0
    """The share of the masked frames that stay as they are."""

    @model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if self.random_share + self.kept_share > 1:
            raise ValueError("random_share and kept_share add up to more than 1")
        return self


class LoraSettings(Settings):
    """Low-rank adaptation of the backbone. The norm after its last block learns along with the adapters."""

    blocks: NonNegativeInt = 4
    """How many of the last blocks are adapted. 0 freezes the backbone."""
    rank: PositiveInt = 8
    """The rank of each update."""
    alpha: PositiveFloat = 1.0
    """Each update is scaled by alpha / rank."""
    weight_decay: NonNegativeFloat | None = None
    """The weight decay of what learns in the backbone. Null takes `pretrain.weight_decay`."""


class PhaseSettings(Settings):
    """One stretch of training under one optimiser."""

    epochs: NonNegativeInt = 30
    """The length of the phase."""
    steps_per_epoch: PositiveInt | None = None
    """Null ends an epoch when the first split in the batch has been through once."""
    warmup_epochs: NonNegativeFloat = 0
    """The learning rates rise over this many epochs."""
    warmup: Literal["linear", "sigmoid"] = "linear"
    """The shape of that rise. `sigmoid` is exp(-5 (1 - p)²) as p goes from 0 to 1."""
    warmup_start: Share = 0.0
    """The share of the learning rates that the warm-up starts from."""
    decay_epochs: NonNegativeFloat = 0
    """The learning rates fall over this many last epochs."""
    decay: Literal["gaussian", "cosine"] = "gaussian"
    """The shape of that fall: exp(-decay_strength p²) as p goes from 0 to 1, or a quarter of a cosine."""
    decay_strength: PositiveFloat = 1.5
    """How far a `gaussian` decay goes."""
    rate: PositiveFloat = 2e-4
    """The peak learning rate of whatever has no other."""
    weight_decay: NonNegativeFloat = 1e-4
    """AdamW's weight decay."""
    max_gradient_norm: PositiveFloat | None = None
    """Gradients are clipped to this norm. Null leaves them as they are."""


class PretrainSettings(PhaseSettings):
    """The rounds of prototypes and masked prediction."""

    iterations: NonNegativeInt = 2
    """The number of rounds. 0 turns pretraining off."""
    later_rounds: Literal["continue", "afresh"] = "continue"
    """`continue` clusters the encoder's frames and trains the same network on. `afresh` clusters its backbone branch
    before the projection, and starts again from the initial network."""
    epochs: PositiveInt = 30
    """The length of each round."""
    decay_epochs: NonNegativeFloat = 20
    """The learning rates fall over this many last epochs."""
    backbone_rate: PositiveFloat = 1e-5
    """The peak learning rate of the backbone, or of its adapters."""
    head_rate: PositiveFloat | None = None
    """That of the mask token, the predictor, the tagging branch and the feature norm. Null takes `rate`."""
    batch_size: PositiveInt = 18
    """Clips in one step on one device."""
    split_shares: dict[TrainingSplit, NonNegativeFloat] = {}
    """The proportions in which the splits fill a batch. If the data has none of those named, all clips are one pool."""
    held_out_clips: NonNegativeInt = 0
    """Set aside this many clips, but at most a twentieth of the largest pool, and keep the epoch with the lowest masked
    loss on them. With none, the last epoch is kept."""
    target: Literal["prototypes", "frames"] = "prototypes"
    """What is predicted for a masked frame. `frames` is the frozen backbone's own features, as in MAT-SED."""
    prototypes: PrototypeSettings = PrototypeSettings()
    """The clustering that gives the pseudo labels."""
    mask: MaskSettings = MaskSettings()
    """Which frames are hidden."""
    lora: LoraSettings | None = LoraSettings()
    """Low-rank adaptation of the backbone. All of it is trained if this is null, or its blocks have no linear layer."""
    cache_frozen: bool = False
    """Store the output of the blocks that LoRA leaves alone. This turns shifts and mixup off."""
    predictor_layers: Literal[1, 2] = 1
    """The linear layers between the context network and the prototypes."""
    objective: str = "prototype_bce"
    """`prototype_bce`, `info_nce`, or a plugin's."""
    temperature: PositiveFloat = 0.1
    """The objective's temperature."""
    tagging_weight: NonNegativeFloat = 0.1
    """The weight of the tagging branch's loss."""
    tagging_target: Literal["linear_softmax", "presence"] = "linear_softmax"
    """A prototype's clip label: its pooled pseudo label, or whether that adds up to at least one frame."""
    augment: AugmentSettings = AugmentSettings()
    """Augmentation in pretraining."""


class HeadPhaseSettings(PhaseSettings):
    """The first phase of fine-tuning, in which only the classifiers learn."""

    epochs: NonNegativeInt = 15
    """The length of the phase. 0 leaves it out."""
    consistency: NonNegativeFloat = 2
    """The final weight of the consistency loss. At 0 the teacher is not run, and is only an average of the weights."""
    ramp: Literal["linear", "sigmoid", "logistic"] = "linear"
    """How that weight rises as p goes from 0 to 1: as p, as exp(-5 (1 - p)²), or as 1 / (1 + exp(5 - 10 p))."""
    ramp_epochs: NonNegativeFloat = 8
    """The consistency weight rises over this many epochs."""


class FullPhaseSettings(HeadPhaseSettings):
    """The second phase of fine-tuning, in which the whole model learns."""

    epochs: NonNegativeInt = 30
    """The length of the phase. 0 leaves it out."""
    warmup_epochs: NonNegativeFloat = 1
    """The learning rates rise over this many epochs."""
    decay_epochs: NonNegativeFloat = 15
    """The learning rates fall over this many last epochs."""
    consistency: NonNegativeFloat = 40
    """The final weight of the consistency loss. At 0 the teacher is not run, and is only an average of the weights."""
    ramp: Literal["linear", "sigmoid", "logistic"] = "sigmoid"
    """How that weight rises as p goes from 0 to 1: as p, as exp(-5 (1 - p)²), or as 1 / (1 + exp(5 - 10 p))."""
    ramp_epochs: NonNegativeFloat = 15
    """The consistency weight rises over this many epochs."""
    classifier_rate: PositiveFloat = 2e-4
    """The peak learning rate of the classifiers."""
    backbone_rate: NonNegativeFloat = 1e-5
    """The peak learning rate of the backbone. 0 freezes it."""
    top_blocks: NonNegativeInt = 4
    """How many of the backbone's last blocks `top_blocks_factor` applies to."""
    top_blocks_factor: PositiveFloat = 1
    """Multiplies the learning rate of those blocks, and of the norm after them."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1
    """Each block of the backbone has this share of the next one's learning rate, and its stem of the first block's."""


class BatchSettings(Settings):
    """Clips from each split in one step on one device."""

    strong: NonNegativeInt = 4
    """Real clips with strong labels."""
    synth: NonNegativeInt = 2
    """Synthetic clips with strong labels."""
    weak: NonNegativeInt = 6
    """Clips with weak labels."""
    unlabeled: NonNegativeInt = 6
    """Clips with no labels."""
    maestro: NonNegativeInt = 4
    """MAESTRO's clips, which the paper does not use. This is about the baseline's fifth of a batch."""

    def for_splits(self, present: Collection[str]) -> dict[str, int]:
        """The sizes for the splits that are `present`. An absent `strong` or `synth` gives its share to the other, or
        else to `weak`."""
        sizes = {split: size for split, size in self if size and split in present}
        labelled = [split for split in ("strong", "synth", "weak") if split in sizes]
        if labelled:
            sizes[labelled[0]] += sum(getattr(self, split) for split in ("strong", "synth") if split not in present)
        return sizes


class FinetuneSettings(Settings):
    """Training on the labels, with a mean teacher."""

    batch: BatchSettings = BatchSettings()
    """Clips from each split in one step on one device."""
    head: HeadPhaseSettings = HeadPhaseSettings()
    """The first phase, in which only the classifiers learn."""
    full: FullPhaseSettings = FullPhaseSettings()
    """The second phase, in which the whole model learns."""
    classifier_bias: float | None = None
    """The frame classifier's first bias. About -4 spares the first steps learning that most classes are mostly absent.
    Null keeps torch's."""
    classifiers_include_pooling: bool = False
    """Count the tagging branch's pooling and the feature norm among the classifiers, in both phases."""
    ema: Share = 0.999
    """The share of its own weights that the teacher keeps at each step."""
    teacher_dropout: bool = False
    """Whether the teacher has dropout."""
    training_mode: bool = False
    """Run the teacher, and what the head phase freezes, in training mode: with dropout, with batch statistics, and with
    running statistics of their own."""
    loss: str = "bce"
    """The supervised loss on frames and clips: `bce`, which is binary cross-entropy, or a plugin's."""
    weak_weight: NonNegativeFloat = 0.5
    """The weight of the loss on the clip scores that are pooled from the frames."""
    weak_from_strong: bool = True
    """Whether strongly labelled clips count in the clip-level losses too."""
    weak_consistency_weight: NonNegativeFloat = 0.5
    """The weight of those clip scores within the consistency loss."""
    weak_consistency_target: Literal["pooled", "tagging"] = "pooled"
    """What they are compared with: the teacher's pooled scores, or its tagging branch if it has one."""
    tagging_weight: NonNegativeFloat = 2
    """The weight of the tagging branch, in the supervised loss and within the consistency loss."""
    round_offsets_up: bool = False
    """Whether an event's target covers the frame in which it ends, even if it ends before that frame's centre."""
    augment: AugmentSettings = AugmentSettings()
    """Augmentation in fine-tuning."""
    two_stage: bool = False
    """First train a tagger, which gives the unlabelled clips weak labels."""
    self_training: bool = False
    """Train a second model, with a first one's frame scores as labels where there are no strong ones."""
    self_training_from: str | None = None
    """A saved detector, a run or an ensemble, whose scores are taken for self-training in place of a first model's."""
    validate_every: PositiveInt = 1
    """The epochs between validations. The last epoch is always validated."""

    @model_validator(mode="after")
    def _can_be_trained(self) -> Self:
        if not self.head.epochs + self.full.epochs:
            raise ValueError("head.epochs and full.epochs are both 0, which would leave the classifier untrained")
        if self.augment.mixup_pairing == "batch":
            raise ValueError("augment.mixup_pairing=batch would mix labelled clips with unlabelled ones")
        return self
