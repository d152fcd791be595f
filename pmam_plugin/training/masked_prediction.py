"""Pretraining: predict the prototypes of masked frames, or the frames themselves."""

from collections.abc import Callable, Iterator

from torch import Tensor, nn
from torch.utils.data import Dataset

from pmam_plugin.config.settings import LoraSettings, PretrainSettings
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.hardware import full_precision
from pmam_plugin.kernels.compiling import compilable
from pmam_plugin.kernels.cuda_graph import Inputs
from pmam_plugin.models.backbones import Backbone
from pmam_plugin.models.masking import BlockMask
from pmam_plugin.models.pmam import PmamTrunk
from pmam_plugin.models.pooling import linear_softmax
from pmam_plugin.training.augment import Augmenter
from pmam_plugin.training.losses import OBJECTIVES, cross_entropy, shares, similarity, squared_error, weighted_sum
from pmam_plugin.training.phase import Phase, RateGroups


def add_lora(backbone: Backbone, settings: LoraSettings | None) -> Callable[[], object]:
    """Freeze the backbone and adapt the linear layers of its last blocks. Returns what merges the adapters in."""
    if settings is None:
        return lambda: None
    backbone.requires_grad_(False).eval()
    blocks = backbone.layer_groups()[::-1][: settings.blocks]
    adapted = {module for block in blocks for module in block.modules() if isinstance(module, nn.Linear)}
    if not adapted:
        return lambda: None
    import peft

    names = [name for name, module in backbone.named_modules() if module in adapted]
    config = peft.LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=names)
    model = peft.LoraModel(backbone, config, "default")
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.cast_input_dtype_enabled = False  # it would copy each input to fp32, for autocast to copy it back
    return model.merge_and_unload


class MaskedPhase(Phase):
    """One round of pretraining, in which the context network fills in masked frames. It changes `trunk` in place."""

    settings: PretrainSettings

    def __init__(
        self, trunk: PmamTrunk, target_width: int, settings: PretrainSettings, clips: Dataset[Batch], plan: BatchPlan
    ) -> None:
        super().__init__(settings, clips, plan)
        self.trunk = trunk.requires_grad_(True).train()
        self.augment = Augmenter(settings.augment, trunk.grid, trunk.front_end.per_db)
        width = trunk.settings.width
        self.mask = BlockMask(width, trunk.grid, settings.mask)
        hidden = [nn.Linear(width, width), nn.GELU()] if settings.predictor_layers == 2 else []
        self.predictor = nn.Sequential(*hidden, nn.Linear(width, target_width))

    def rate_groups(self) -> RateGroups:
        return [
            (self.trunk.backbone.parameters(), self.settings.backbone_rate),
            (self.parameters(), self.settings.rate),
        ]

    def inputs(self, batch: Batch) -> Inputs:
        mel, batch = self.trunk.inputs(batch)
        with full_precision(mel):
            if batch.tokens is None:  # stored tokens cannot follow a shift or a mix
                mel, batch = self.augment.rearrange(mel, batch)
            return batch, [self.augment.recolour(mel)]

    def losses(self, inputs: Inputs, parts: list[slice]) -> Iterator[dict[str, Tensor]]:
        batch, (mel,) = inputs
        masked = self.mask.draw(batch.valid)
        weights = shares(masked)
        for rows in parts:
            yield self.terms(mel[rows], batch.rows(rows), masked[rows], weights[rows], 1 / len(mel))

    def terms(self, mel: Tensor, part: Batch, masked: Tensor, by_frame: Tensor, by_clip: float) -> dict[str, Tensor]:
        """`by_frame` and `by_clip` are each frame's and each clip's share of the whole batch's loss."""
        raise NotImplementedError

    def predict(self, latent: Tensor, masked: Tensor, valid: Tensor) -> Tensor:
        """For every frame. Picking out the masked ones saves next to nothing, and means waiting for a GPU."""
        return self.predictor(self.trunk.context(self.mask(latent, masked, valid), valid))


class MaskedPrediction(MaskedPhase):
    """PMAM's round. It leaves a plain trunk, with LoRA merged."""

    means: Tensor

    def __init__(
        self, trunk: PmamTrunk, means: Tensor, settings: PretrainSettings, clips: Dataset[Batch], plan: BatchPlan
    ) -> None:
        super().__init__(trunk, means.shape[1], settings, clips, plan)
        self.merge_lora = add_lora(trunk.backbone, LoraSettings(blocks=0) if trunk.embeds else settings.lora)
        self.objective = OBJECTIVES[settings.objective]
        self.register_buffer("means", means.clone())
        self.tagger = nn.Linear(trunk.backbone.width, len(means)) if trunk.settings.tagging_branch else None

    def terms(self, mel: Tensor, part: Batch, masked: Tensor, by_frame: Tensor, by_clip: float) -> dict[str, Tensor]:
        assert part.pseudo is not None
        adapted = self.settings.lora.blocks if self.settings.lora else 0
        latent, summary = self.trunk.encode(mel, part, adapted_blocks=adapted)
        predictions = self.predict(latent, masked, part.valid)
        with full_precision(mel):
            frames = weighted_sum(self._frame_losses(predictions, part.pseudo), by_frame)
            if self.tagger is None or summary is None:
                return {"loss": frames, "prototypes": frames}
            tags = cross_entropy(self.tagger(summary.float()).sigmoid(), linear_softmax(part.pseudo, part.valid))
        tagging = tags.mean(1).sum() * by_clip
        return {"loss": frames + self.settings.tagging_weight * tagging, "prototypes": frames, "tagging": tagging}

    @compilable
    def _frame_losses(self, predictions: Tensor, pseudo: Tensor) -> Tensor:
        return self.objective(similarity(predictions, self.means), pseudo, self.settings.temperature)

    def on_fit_end(self) -> None:
        self.merge_lora()


class MaskedReconstruction(MaskedPhase):
    """MAT-SED's round (Cai et al., Interspeech 2024): regress the frozen backbone's own frames."""

    def __init__(self, trunk: PmamTrunk, settings: PretrainSettings, clips: Dataset[Batch], plan: BatchPlan) -> None:
        super().__init__(trunk, trunk.backbone.width, settings, clips, plan)
        for maker_of_targets in (trunk.backbone, trunk.encoder.norm):
            maker_of_targets.requires_grad_(False).eval()

    def terms(self, mel: Tensor, part: Batch, masked: Tensor, by_frame: Tensor, by_clip: float) -> dict[str, Tensor]:
        encoder = self.trunk.encoder
        features = encoder.backbone(mel) if part.embeddings is None else part.embeddings
        predictions = self.predict(encoder(mel, features), masked, part.valid)
        errors = squared_error(predictions.float(), encoder.backbone_frames(mel, features).float())
        return {"loss": weighted_sum(errors.mean(2), by_frame)}
