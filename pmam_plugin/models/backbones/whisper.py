"""Whisper's encoder (Radford et al., 2022), with its weights from transformers."""

from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pmam_plugin.models.backbones.base import check_options, layers_to_keep
from pmam_plugin.models.backbones.hub import load_transformers_model
from pmam_plugin.models.backbones.vit import Block, BlockStack
from pmam_plugin.models.front_ends import WhisperMel


class Whisper(BlockStack):
    """The output of the first `layers` layers, on the clip's own frames instead of 30 s of padding."""

    max_seconds = 30.0
    positions: Tensor

    def __init__(self, layers: int = 4, width: int = 384, heads: int = 6, mlp: int = 1536, bands: int = 80) -> None:
        super().__init__(layers=layers, width=width, heads=heads, mlp=mlp, bands=bands)
        self.width = width
        self.frame_block = layers
        self.front_end = WhisperMel(bands)
        self.conv1 = nn.Conv1d(bands, width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, stride=2, padding=1)
        self.register_buffer("positions", torch.zeros(1500, width))
        self.blocks = nn.ModuleList(Block(width, heads, mlp, 1e-5) for _ in range(layers))

    @classmethod
    def pretrained(cls, weights: str | None, **options: Any) -> Self:
        name = weights or "openai/whisper-tiny"
        source = load_transformers_model("WhisperModel", name).encoder
        config = source.config
        sizes = {
            "width": config.d_model,
            "heads": config.encoder_attention_heads,
            "mlp": config.encoder_ffn_dim,
            "bands": config.num_mel_bins,
        }
        check_options(name, options, sizes)
        backbone = cls(layers_to_keep(name, options, config.encoder_layers), **sizes)
        backbone.conv1.load_state_dict(source.conv1.state_dict())
        backbone.conv2.load_state_dict(source.conv2.state_dict())
        backbone.positions.copy_(source.embed_positions.weight.detach())
        for block, layer in zip(backbone.blocks, source.layers, strict=False):
            attention = layer.self_attn
            linears = (attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj, layer.fc1, layer.fc2)
            cast(Block, block).take_weights((layer.self_attn_layer_norm, layer.final_layer_norm), linears)
        return backbone

    def tokens(self, mel: Tensor) -> Tensor:
        frames = F.gelu(self.conv2(F.gelu(self.conv1(mel.mT)))).mT.contiguous()
        return frames + self.positions[: frames.shape[1]]
