"""The checkpoints that the PMAM authors' training writes, under our names."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pmam_plugin.config.model import PmamSettings
from pmam_plugin.models.convert.pretrained_sed import under

_BLOCK = r"decoder\.encoder_blocks\.(\d+)"
_RENAMES = {
    r"backbone": "trunk.encoder.backbone.net",
    r"out_norm": "trunk.encoder.norm",
    r"transformer_projector": "trunk.encoder.backbone_projection",
    r"cnn_projector": "trunk.encoder.cnn_projection",
    r"merge_weight": "trunk.encoder.cnn_weight",
    r"cnn\.cnn\.conv(\d+)": r"trunk.encoder.cnn.layers.\1.0",
    r"cnn\.cnn\.batchnorm(\d+)": r"trunk.encoder.cnn.layers.\1.1",
    r"cnn\.cnn\.cg(\d+)\.linear": r"trunk.encoder.cnn.layers.\1.2.gate",
    rf"{_BLOCK}\.norm1": r"trunk.context.blocks.\1.norm",
    rf"{_BLOCK}\.norm2": r"trunk.context.blocks.\1.mlp.0",
    rf"{_BLOCK}\.mlp\.fc1": r"trunk.context.blocks.\1.mlp.1",
    rf"{_BLOCK}\.mlp\.fc2": r"trunk.context.blocks.\1.mlp.3",
    rf"{_BLOCK}\.attn\.in_proj": r"trunk.context.blocks.\1.attention.qkv",
    rf"{_BLOCK}\.attn\.out_proj": r"trunk.context.blocks.\1.attention.output",
    rf"{_BLOCK}\.attn\.linear_pos": r"trunk.context.blocks.\1.attention.position",
    rf"{_BLOCK}\.attn\.pos_bias_u": r"trunk.context.blocks.\1.attention.content_bias",
    rf"{_BLOCK}\.attn\.pos_bias_v": r"trunk.context.blocks.\1.attention.position_bias",
    r"f_pool_module": "trunk.encoder.frequency_pooling",
    r"at_adpater\.0": "trunk.tag_pooling",
    r"at_adpater\.1": "heads.tags",
    r"classifier": "heads.frames",
}
# AudioSet's classifiers, and adapters whose product their layer's weight holds already.
_UNUSED = re.compile(r"^backbone\.head|\.lora_[AB]$")


def released_state(checkpoint: Any) -> dict[str, Tensor] | None:
    """The tensors of one of the authors' checkpoints, or None if this is something else."""
    if not isinstance(checkpoint, Mapping):
        return None
    state = {str(name).removeprefix("module."): value for name, value in checkpoint.items()}
    return state if any(re.match(_BLOCK, name) for name in state) else None


def renamed(name: str, renames: Mapping[str, str] = _RENAMES) -> str:
    """A parameter's name, with the first of the patterns that matches its leading words replaced."""
    for pattern, replacement in renames.items():
        new_name, found = re.subn(rf"^{pattern}(?=\.|$)", replacement, name)
        if found:
            return new_name
    return name


def convert_state(state: Mapping[str, Tensor], settings: PmamSettings) -> dict[str, Tensor]:
    """From their state dict to that of our `Pmam` with those settings. Names that it does not know stay as they are."""
    ours = {renamed(name): value for name, value in state.items() if not _UNUSED.search(name)}
    ours = {name: _reshaped(name, value) for name, value in ours.items()}
    pools = {
        "trunk.encoder.frequency_pooling.": settings.pooling_heads,
        "trunk.tag_pooling.": settings.tagging_heads or settings.pooling_heads,
    }
    for prefix, heads in pools.items():
        if pool := under(prefix, ours):
            ours = {name: value for name, value in ours.items() if not name.startswith(prefix)}
            ours |= {prefix + name: value for name, value in _attention_pooling(pool, heads).items()}
    return ours


def _reshaped(name: str, value: Tensor) -> Tensor:
    if name.endswith("cnn_weight"):
        return value.reshape(())
    if name.endswith("gate.weight"):
        return value[..., None, None]
    if name.endswith(("content_bias", "position_bias")):
        return value[:, None]
    if name.endswith("position.weight"):  # their sines and cosines alternate
        return torch.cat([value[:, 0::2], value[:, 1::2]], 1)
    return value


def _attention_pooling(pool: Mapping[str, Tensor], heads: int) -> dict[str, Tensor]:
    """They project a learned token to get the query. The keys' bias cancels in the softmax."""
    query_weight, key_weight, value_weight = pool["frequency_att.in_proj_weight"].chunk(3)
    query_bias, _, value_bias = pool["frequency_att.in_proj_bias"].chunk(3)
    return {
        "query": (query_weight @ pool["f_att_token"].flatten() + query_bias).view(heads, -1),
        "key.weight": key_weight,
        "value.weight": value_weight,
        "value.bias": value_bias,
        "output.weight": pool["frequency_att.out_proj.weight"],
        "output.bias": pool["frequency_att.out_proj.bias"],
    }
