"""PMAM's pretraining: predict the prototypes of masked frames."""

from collections.abc import Callable, Iterator

from torch import Tensor, nn
from torch.utils.data import Dataset

from pmam_plugin.config.settings import LoraSettings, PretrainSettings
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.hardware import full_precision
from pmam_plugin.models.backbones import Backbone
from pmam_plugin.models.masking import BlockMask
from pmam_plugin.models.pmam import Trunk
from pmam_plugin.models.pooling import linear_softmax
from pmam_plugin.training.augment import Augmenter
from pmam_plugin.training.losses import OBJECTIVES, cross_entropy, shares, similarity, weighted_sum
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
    return peft.LoraModel(backbone, config, "default").merge_and_unload


class MaskedPrediction(Phase):
    """One round of pretraining. It changes `trunk` in place, and leaves it a plain trunk with LoRA merged."""

    settings: PretrainSettings
    means: Tensor

    def __init__(
        self, trunk: Trunk, means: Tensor, settings: PretrainSettings, clips: Dataset[Batch], plan: BatchPlan
    ) -> None:
        super().__init__(settings, clips, plan)
        self.trunk = trunk.requires_grad_(True).train()
        self.merge_lora = add_lora(trunk.backbone, settings.lora)
        self.augment = Augmenter(settings.augment, trunk.grid, trunk.backbone.front_end.per_db)
        self.objective = OBJECTIVES[settings.objective]
        self.register_buffer("means", means.clone())
        width = trunk.settings.width
        self.mask = BlockMask(width, trunk.grid, settings.mask)
        hidden = [nn.Linear(width, width), nn.GELU()] if settings.predictor_layers == 2 else []
        self.predictor = nn.Sequential(*hidden, nn.Linear(width, means.shape[1]))
        self.tagger = nn.Linear(trunk.backbone.width, len(means))

    def rate_groups(self) -> RateGroups:
        return [
            (self.trunk.backbone.parameters(), self.settings.backbone_rate),
            (self.parameters(), self.settings.rate),
        ]

    def losses(self, batch: Batch, parts: list[slice]) -> Iterator[dict[str, Tensor]]:
        with full_precision(batch.audio):
            mel, batch = self.augment.rearrange(self.trunk.backbone.front_end(batch.audio), batch)
            mel = self.augment.recolour(mel)
        assert batch.pseudo is not None
        masked = self.mask.draw(batch.valid)
        frame_weights, clip_weight = shares(masked), 1 / len(mel)
        for rows in parts:
            valid, pseudo, scored = batch.valid[rows], batch.pseudo[rows], masked[rows]
            latent, summary = self.trunk.encode(mel[rows], valid, batch.embeddings_of(rows))
            predictions = self.predictor(self.trunk.context(self.mask(latent, scored, valid), valid)[scored])
            with full_precision(mel):
                by_frame = self.objective(
                    similarity(predictions, self.means), pseudo[scored], self.settings.temperature
                )
                by_clip = cross_entropy(self.tagger(summary.float()).sigmoid(), linear_softmax(pseudo, valid)).mean(1)
            frames, tags = weighted_sum(by_frame, frame_weights[rows][scored]), by_clip.sum() * clip_weight
            yield {"loss": frames + self.settings.tagging_weight * tags, "prototypes": frames, "tagging": tags}

    def on_fit_end(self) -> None:
        self.merge_lora()
