"""BEATs (Chen et al., ICML 2023), on SpeechBrain's encoder and from the user's checkpoint."""

import importlib.util
import warnings
from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor, nn

from pmam_plugin.errors import InputError
from pmam_plugin.models.backbones.base import Backbone
from pmam_plugin.models.checkpoints import read_checkpoint
from pmam_plugin.models.front_ends import BeatsMel


class Beats(Backbone):
    """`cfg` is the checkpoint's description of its architecture."""

    max_seconds = 30.0

    def __init__(self, cfg: dict[str, Any] | None = None) -> None:
        super().__init__(cfg=cfg)
        library = _library()
        # Its layer dropping draws from NumPy, where a run's seed does not reach.
        config = library.BEATsConfig({**(cfg or {}), "encoder_layerdrop": 0.0})
        patch, embedded, self.width = config.input_patch_size, config.embed_dim, config.encoder_embed_dim
        self.front_end = BeatsMel()
        self.frequency_patches = self.front_end.bands // patch
        self.patch_embedding = nn.Conv2d(1, embedded, patch, patch, bias=config.conv_bias)
        self.layer_norm = nn.LayerNorm(embedded)
        self.post_extract_proj = nn.Linear(embedded, self.width) if embedded != self.width else nn.Identity()
        self.encoder = library.TransformerEncoder(config)

    @classmethod
    def pretrained(cls, weights: str | None, **options: Any) -> Self:
        if weights is None:
            raise InputError(
                "BEATs needs its checkpoint. Get BEATs_iter3_plus_AS2M.pt from github.com/microsoft/unilm/tree/master/"
                "beats and pass model.backbone.weights=FILE."
            )
        checkpoint = read_checkpoint(weights)
        try:
            backbone = cls(dict(checkpoint["cfg"]))
            backbone.load_state_dict({k: v for k, v in checkpoint["model"].items() if not k.startswith("predictor.")})
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(f"{weights}: not a BEATs checkpoint ({error!r:.300})") from error
        return backbone

    def layer_groups(self) -> Sequence[nn.Module]:
        return list(self.encoder.layers)

    def forward(self, mel: Tensor) -> Tensor:
        patches = self.layer_norm(self.patch_embedding(mel[:, None]).flatten(2).mT)
        return self.encoder(self.post_extract_proj(patches))[0].unflatten(1, (-1, self.frequency_patches))

    def embed_mel(self, mel: Tensor) -> Tensor:
        """The baseline takes the patches as one sequence, all bands of a step in turn."""
        return self(mel).flatten(1, 2)


def _library() -> Any:
    if not importlib.util.find_spec("speechbrain"):
        raise InputError("BEATs needs SpeechBrain. Install this package with its [beats] extra.")
    with warnings.catch_warnings(action="ignore"):
        from speechbrain.lobes.models import beats
    return beats
