"""The settings of a whole run."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pmam_plugin.config.common import Settings
from pmam_plugin.config.decoding_settings import DecodeSettings, PostprocessorSettings, SelectionSettings
from pmam_plugin.config.model import ModelSettings, PmamSettings
from pmam_plugin.config.runtime import RuntimeSettings
from pmam_plugin.config.settings import FinetuneSettings, PhaseSettings, PretrainSettings


class MixtureSettings(Settings):
    """Extra training clips, each the sum of two from one split."""

    per_clip: dict[Literal["strong", "synth", "weak", "unlabeled", "maestro"], NonNegativeInt] = {}
    """How many mixtures are made for each clip, by split, such as `{strong: 3, unlabeled: 1}`."""
    speed: Annotated[float, Field(ge=1, le=2)] = 1.5
    """Each part plays up to this many times faster or slower, which changes its pitch too."""
    equaliser_db: NonNegativeFloat = 15.0
    """Each part goes through a random equaliser whose gains reach this many decibels."""


class Config(Settings):
    """Every setting of a run. `load_config` makes one from a preset or a file."""

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 42
    """On a CPU, the same seed, machine and number of threads give the same result to the bit."""
    classes: list[str] | None = None
    """The classes to detect, in order. Null takes them from the training labels."""
    max_clips: PositiveInt | None = None
    """Use only this many recordings of each split, for a quick trial."""
    max_unlabelled_hours: PositiveFloat | None = None
    """Train on a seeded sample of the audio that has no labels, spread over it all. The rest is never converted."""
    embeddings: Path | None = None
    """The folder of the baseline's HDF5 files, for the `stored` backbone."""
    start_from: Path | None = None
    """A finished run, whose pretrained trunk replaces `model` and `pretrain`."""
    model: ModelSettings = PmamSettings()
    """The network."""
    mixtures: MixtureSettings = MixtureSettings()
    """Extra training clips, each the sum of two from one split."""
    crops: bool = False
    """Make every training clip afresh: crops around events, balanced over the classes, varied by `mixtures.speed` and
    `mixtures.equaliser_db`, and mixed. An epoch then needs `steps_per_epoch`."""
    pretrain: PretrainSettings = PretrainSettings()
    """The rounds of prototypes and masked prediction, which need no labels."""
    finetune: FinetuneSettings = FinetuneSettings()
    """Training on the labels, with a mean teacher."""
    self_training_rounds: PositiveInt = 1
    """How often self-training labels the audio and trains on it."""
    student_continues: bool = False
    """In self-training, the second model goes on from the first one's weights instead of the pretrained trunk. There
    is no first model with `finetune.self_training_from`."""
    partner: dict[str, Any] = {}
    """A second system, which is trained on the same data and joins this one in an ensemble. It is written as a settings
    file is, such as `{extends: birds_quick}`, and takes this run's seed, classes, `max_clips` and `runtime`."""
    decode: DecodeSettings = DecodeSettings()
    """How the network's output becomes raw scores."""
    postprocess: dict[str, PostprocessorSettings] = Field(
        default={"median": PostprocessorSettings(), "sebb": PostprocessorSettings()}, min_length=1
    )
    """The post-processors by name. The one that validates best becomes the model's default."""
    selection: SelectionSettings = SelectionSettings()
    """How validation chooses the epoch, the filters and the default post-processor."""
    report: bool = True
    """Whether to write `RUN/report.html`."""
    runtime: RuntimeSettings = RuntimeSettings()
    """Devices, precision and memory."""
    by_hand: frozenset[str] = Field(default=frozenset(), exclude=True, repr=False)
    """Not a setting: the keys that came from the user's own files and overrides. `load_config` fills it in."""

    def is_given_by_hand(self, key: str) -> bool:
        """Whether the user set this dotted key, a group that holds it, or something inside it."""
        return any(f"{key}.".startswith(f"{given}.") or given.startswith(f"{key}.") for given in self.by_hand)

    @model_validator(mode="after")
    def _pretraining_fits_the_model(self) -> Self:
        if self.pretrain.iterations and self.model.architecture == "crnn":
            raise ValueError(
                "a CRNN is not pretrained, so give pretrain.iterations=0, or start from the baseline preset"
            )
        if self.pretrain.cache_frozen and (self.pretrain.lora is None or self.pretrain.target == "frames"):
            raise ValueError("pretrain.cache_frozen needs pretrain.lora and pretrain.target=prototypes")
        return self

    @model_validator(mode="after")
    def _crops_fit(self) -> Self:
        if not self.crops:
            return self
        phases: dict[str, PhaseSettings] = {"finetune.head": self.finetune.head, "finetune.full": self.finetune.full}
        if self.pretrain.iterations and not self.start_from:
            phases["pretrain"] = self.pretrain
        if endless := [name for name, phase in phases.items() if phase.epochs and not phase.steps_per_epoch]:
            raise ValueError(f"crops never run out, so an epoch needs {endless[0]}.steps_per_epoch")
        if any(self.mixtures.per_clip.values()):
            raise ValueError("crops are mixed already, so mixtures.per_clip must be {}")
        if self.pretrain.cache_frozen or self.pretrain.held_out_clips:
            raise ValueError("crops are new at every step, so pretrain.cache_frozen and held_out_clips cannot be used")
        return self
