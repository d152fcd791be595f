"""BEATs (Chen et al., ICML 2023), on SpeechBrain's encoder, from Microsoft's checkpoints or PretrainedSED's."""

import os
import warnings
from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor, nn

from pmam_plugin.errors import InputError
from pmam_plugin.models.backbones.base import Backbone, check_options, layers_to_keep
from pmam_plugin.models.convert.pretrained_sed import read_published, under
from pmam_plugin.models.front_ends import BeatsMel

PADDED_MEL_FRAMES = 2  # the front end fills in those that Kaldi drops at a clip's end
# PretrainedSED's files do not describe their architecture, which is that of BEATs_iter3_plus_AS2M.
PRETRAINED_SED_CFG = {
    "input_patch_size": 16,
    "embed_dim": 512,
    "encoder_layers": 12,
    "encoder_embed_dim": 768,
    "encoder_ffn_embed_dim": 3072,
    "encoder_attention_heads": 12,
    "deep_norm": True,
    "relative_position_embedding": True,
    "num_buckets": 320,
    "max_distance": 800,
    "gru_rel_pos": True,
}


class Beats(Backbone):
    """Patches of 16 mel frames by 16 bands.

    Args:
        cfg: The checkpoint's description of its architecture.
        padded_step: Let the front end's padding complete a last step, as models of format 1 were trained to.
        layers: Keep only the first so many. By default all are kept.
    """

    max_seconds = 30.0
    allows_cuda_graph = True  # without its layer dropping, SpeechBrain's encoder does the same at every step

    def __init__(self, cfg: dict[str, Any] | None = None, padded_step: bool = False, layers: int | None = None) -> None:
        super().__init__(cfg=cfg, padded_step=padded_step, layers=layers)
        library = _library()
        # Its layer dropping draws from NumPy, where a run's seed does not reach.
        config = library.BEATsConfig({**(cfg or {}), "encoder_layerdrop": 0.0})
        self.width = config.encoder_embed_dim
        self.patch = config.input_patch_size
        self.unread_mel_frames = 0 if padded_step else PADDED_MEL_FRAMES
        self.front_end = BeatsMel()
        self.frequency_patches = self.front_end.bands // self.patch
        self.patch_embedding = nn.Conv2d(1, config.embed_dim, self.patch, self.patch, bias=config.conv_bias)
        self.layer_norm = nn.LayerNorm(config.embed_dim)
        projects = config.embed_dim != self.width
        self.post_extract_proj = nn.Linear(config.embed_dim, self.width) if projects else nn.Identity()
        self.encoder = library.TransformerEncoder(config)
        # Cut from the whole encoder, as each layer's residual is scaled by the depth that it was trained at.
        self.encoder.layers = self.encoder.layers[:layers]

    @classmethod
    def pretrained(cls, weights: str | None, **options: Any) -> Self:
        if weights is None:
            raise InputError(
                "BEATs needs its checkpoint. For the baseline's, get BEATs_iter3_plus_AS2M.pt from "
                "github.com/microsoft/unilm/tree/master/beats and pass model.backbone.weights=FILE. "
                "Or have PretrainedSED's downloaded, with model.backbone.weights=BEATs_strong_1."
            )
        checkpoint = read_published(weights, "BEATs")
        try:
            if "cfg" in checkpoint:
                cfg = dict(checkpoint["cfg"])
                state = checkpoint["model"]
            else:  # the published files have the first prefix, and those that its training script writes the second
                cfg = PRETRAINED_SED_CFG
                state = under("model.model.", checkpoint) | under("model.beats.", checkpoint)
            check_options(weights, options, {"cfg": cfg})
            depth = _library().BEATsConfig(cfg).encoder_layers
            layers = layers_to_keep(weights, options, depth)
            backbone = cls(**{**options, "cfg": cfg})
            unused = ("predictor.", *(f"encoder.layers.{number}." for number in range(layers, depth)))
            backbone.load_state_dict({name: value for name, value in state.items() if not name.startswith(unused)})
        except (KeyError, TypeError, AttributeError, RuntimeError) as error:
            raise InputError(f"{weights}: not a BEATs checkpoint ({error!r:.300})") from error
        return backbone

    def layer_groups(self) -> Sequence[nn.Module]:
        return list(self.encoder.layers)

    def forward(self, mel: Tensor) -> Tensor:
        covered = mel[:, None, : self.mel_frames_covered(mel.shape[1])]
        patches = self.layer_norm(self.patch_embedding(covered).flatten(2).mT)
        return self.encoder(self.post_extract_proj(patches))[0].unflatten(1, (-1, self.frequency_patches))

    def mel_frames_covered(self, mel_frames: int) -> int:
        return (mel_frames - self.unread_mel_frames) // self.patch * self.patch

    def embed_mel(self, mel: Tensor) -> Tensor:
        """The baseline takes the patches as one sequence, all bands of a step in turn."""
        return self(mel).flatten(1, 2)


def _library() -> Any:
    """Unless told not to, importing SpeechBrain changes torch's settings for the whole process, TF32 among them."""
    variable = "SB_DISABLE_QUIRKS"
    before = os.environ.get(variable)
    os.environ[variable] = "allow_tf32,disable_jit_profiling,disable_cudnn_benchmarking"
    try:
        with warnings.catch_warnings(action="ignore"):
            from speechbrain.lobes.models import beats
    except (ImportError, AttributeError) as error:  # releases before 1.1 call functions that torchaudio has dropped
        raise InputError(
            f"BEATs needs SpeechBrain 1.1 or later ({error}). Install this package with its [beats] extra."
        ) from error
    finally:
        del os.environ[variable]
        if before is not None:
            os.environ[variable] = before
    return beats
