"""Whisper's encoder (Radford et al., 2022), from transformers."""

from collections.abc import Sequence
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor, nn

from pmam_plugin.errors import InputError
from pmam_plugin.models.backbones.base import Backbone
from pmam_plugin.models.backbones.hub import load_transformers_model
from pmam_plugin.models.front_ends import WhisperMel


class Whisper(Backbone):
    """The first `layers` layers, run on the clip's own frames instead of 30 s of padding."""

    max_seconds = 30.0

    def __init__(self, layers: int = 4, width: int = 384, heads: int = 6, mlp: int = 1536, bands: int = 80) -> None:
        from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

        super().__init__(layers=layers, width=width, heads=heads, mlp=mlp, bands=bands)
        self.width = width
        self.front_end = WhisperMel(bands)
        config = WhisperConfig(
            encoder_layers=layers,
            d_model=width,
            encoder_attention_heads=heads,
            encoder_ffn_dim=mlp,
            num_mel_bins=bands,
            attn_implementation="sdpa",
        )
        self.net = WhisperEncoder(config)
        positions = self.net.embed_positions.weight.detach()
        del self.net.embed_positions.weight
        self.net.embed_positions.register_buffer("weight", positions)  # sinusoids, which no phase may train
        del self.net.layer_norm  # it belongs to the last layer; the encoder normalises whichever one is used

    @classmethod
    def pretrained(cls, weights: str | None, **options: Any) -> Self:
        name = weights or "openai/whisper-tiny"
        source = load_transformers_model("WhisperModel", name)
        config = source.config
        layers = options.get("layers", config.encoder_layers)
        if layers not in range(1, config.encoder_layers + 1):
            raise InputError(f"{name}: has {config.encoder_layers} layers, so layers cannot be {layers}.")
        backbone = cls(
            layers, config.d_model, config.encoder_attention_heads, config.encoder_ffn_dim, config.num_mel_bins
        )
        state = source.encoder.state_dict()
        backbone.net.load_state_dict({key: state[key] for key in backbone.net.state_dict()})
        return backbone

    def layer_groups(self) -> Sequence[nn.Module]:
        return list(self.net.layers)

    def forward(self, mel: Tensor) -> Tensor:
        frames = F.gelu(self.net.conv2(F.gelu(self.net.conv1(mel.mT)))).mT.contiguous()
        frames = frames + self.net.embed_positions.weight[: frames.shape[1]]
        for layer in self.net.layers:
            frames = layer(frames, None)
        return frames
