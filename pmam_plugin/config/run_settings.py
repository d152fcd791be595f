"""The settings of a whole run."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from pmam_plugin.config.base import Settings
from pmam_plugin.config.decoding_settings import DecodeSettings, PostprocessorSettings
from pmam_plugin.config.model import ModelSettings, PmamSettings
from pmam_plugin.config.settings import FinetuneSettings, PretrainSettings


class MixtureSettings(Settings):
    """Extra training clips, each the sum of two from one split."""

    per_clip: dict[Literal["strong", "synth", "weak", "unlabeled", "maestro"], NonNegativeInt] = {}
    speed: Annotated[float, Field(ge=1, le=2)] = 1.5  # each part plays up to this many times faster or slower
    equaliser_db: NonNegativeFloat = 15.0


class RuntimeSettings(Settings):
    """How to run. Only `precision`, the devices and `compile`, which draws other dropout masks, change the result."""

    gpus: NonNegativeInt | None = None  # on each node; 0 is the CPU, and None takes one GPU if there is one
    cpu_processes: PositiveInt = 1
    nodes: PositiveInt = 1
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    compile: bool | None = None  # torch.compile for training on a GPU; None takes it for long phases
    cuda_graph: bool = True  # on one GPU, record a step's kernels once and replay them
    accumulate: PositiveInt = 1  # splits each step's batch into this many parts, to save memory
    workers: NonNegativeInt | None = None  # None takes 4 on a GPU and 0 on the CPU
    inference_batch: PositiveInt | None = None  # None takes 32 on a GPU and 8 on the CPU
    energy_country: Annotated[str, Field(pattern="^[A-Z]{3}$")] | None = None  # such as FRA; turns CodeCarbon on
    cache_dir: Path | None = None  # None takes $PMAM_CACHE, or else the user's cache folder


class Config(Settings):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 42
    classes: list[str] | None = None  # None takes them from the training labels
    max_clips: PositiveInt | None = None  # of each split, for quick trials
    embeddings: Path | None = None  # the folder of the baseline's HDF5 files, for the `stored` backbone
    start_from: Path | None = None  # a finished run, whose pretrained trunk replaces `model` and `pretrain`
    model: ModelSettings = PmamSettings()
    mixtures: MixtureSettings = MixtureSettings()
    pretrain: PretrainSettings = PretrainSettings()
    finetune: FinetuneSettings = FinetuneSettings()
    decode: DecodeSettings = DecodeSettings()
    postprocess: dict[str, PostprocessorSettings] = Field(
        default={"median": PostprocessorSettings(), "sebb": PostprocessorSettings()}, min_length=1
    )
    report: bool = True  # write RUN/report.html
    runtime: RuntimeSettings = RuntimeSettings()

    @model_validator(mode="after")
    def _pretraining_fits_the_model(self) -> Self:
        if self.pretrain.iterations and self.model.architecture == "crnn":
            raise ValueError("a CRNN is not pretrained, so pretrain.iterations must be 0")
        if self.pretrain.cache_frozen and (self.pretrain.lora is None or self.pretrain.target == "frames"):
            raise ValueError("pretrain.cache_frozen needs pretrain.lora and pretrain.target=prototypes")
        return self
