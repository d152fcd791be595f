"""The Audio Spectrogram Transformer (Gong et al., Interspeech 2021), with its weights from transformers."""

from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pmam_plugin.errors import InputError
from pmam_plugin.models.backbones.base import check_options, layers_to_keep
from pmam_plugin.models.backbones.hub import load_transformers_model
from pmam_plugin.models.backbones.vit import Block, BlockStack
from pmam_plugin.models.front_ends import KaldiMel

PATCH, STRIDE, BANDS, MEL_FRAMES, CLASS_TOKENS = 16, 10, 128, 1024, 2


class Ast(BlockStack):
    """The patches after the first `layers` layers. As in its training, a clip is padded to 10.24 s."""

    frequency_patches = 12
    max_seconds = 10.1

    def __init__(
        self, layers: int = 12, width: int = 768, heads: int = 12, mlp: int = 3072, eps: float = 1e-12
    ) -> None:
        super().__init__(layers=layers, width=width, heads=heads, mlp=mlp, eps=eps)
        self.width = width
        self.frame_block = layers
        self.front_end = KaldiMel()
        self.patches = nn.Conv2d(1, width, PATCH, STRIDE)
        self.class_tokens = nn.Parameter(torch.zeros(1, CLASS_TOKENS, width))
        steps = (MEL_FRAMES - PATCH) // STRIDE + 1
        self.positions = nn.Parameter(torch.zeros(1, CLASS_TOKENS + self.frequency_patches * steps, width))
        self.blocks = nn.ModuleList(Block(width, heads, mlp, eps) for _ in range(layers))

    @classmethod
    def pretrained(cls, weights: str | None, **options: Any) -> Self:
        name = weights or "MIT/ast-finetuned-audioset-10-10-0.4593"
        source = load_transformers_model("ASTModel", name)
        config = source.config
        embeddings = source.embeddings
        patching = (config.patch_size, config.frequency_stride, config.time_stride)
        if patching != (PATCH, STRIDE, STRIDE) or (config.num_mel_bins, config.max_length) != (BANDS, MEL_FRAMES):
            raise InputError(f"{name}: only AST models for 1,024 x 128 mels with strides of 10 are supported.")
        sizes = {
            "width": config.hidden_size,
            "heads": config.num_attention_heads,
            "mlp": config.intermediate_size,
            "eps": config.layer_norm_eps,
        }
        check_options(name, options, sizes)
        backbone = cls(layers_to_keep(name, options, config.num_hidden_layers), **sizes)
        backbone.patches.load_state_dict(embeddings.patch_embeddings.projection.state_dict())
        backbone.class_tokens.data.copy_(torch.cat([embeddings.cls_token, embeddings.distillation_token], 1).detach())
        backbone.positions.data.copy_(embeddings.position_embeddings.detach())
        # The names of these parts vary between releases of transformers; their order does not.
        source_layers = [module for module in source.modules() if hasattr(module, "layernorm_before")]
        for block, layer in zip(backbone.blocks, source_layers, strict=False):
            linears = [module for module in layer.modules() if isinstance(module, nn.Linear)]
            cast(Block, block).take_weights((layer.layernorm_before, layer.layernorm_after), linears)
        return backbone

    def tokens(self, mel: Tensor) -> Tensor:
        padded = F.pad(mel, (0, 0, 0, MEL_FRAMES - mel.shape[1]), value=KaldiMel.PADDING)
        patches = self.patches(padded.mT[:, None]).flatten(2).mT
        return torch.cat([self.class_tokens.expand(len(mel), -1, -1), patches], 1) + self.positions

    def arrange(self, tokens: Tensor, mel: Tensor) -> Tensor:
        grid = tokens[:, CLASS_TOKENS:].unflatten(1, (self.frequency_patches, -1)).transpose(1, 2)
        return grid[:, : round(mel.shape[1] / STRIDE)]
