"""The challenge's measure of a model's cost."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from pmam_plugin.models.network import Network


@torch.no_grad()
def count_macs(model: Network) -> int:
    """Multiply-accumulates in matrix products and convolutions, attention included, for 10 s of audio.

    The model should be on the CPU, as the counter cannot see into cuDNN's GRU.
    """
    trunk = model.trunk
    grid = trunk.grid
    device = next(model.parameters()).device
    audio = torch.zeros(1, grid.samples, device=device)
    valid = torch.ones(1, grid.frames, dtype=torch.bool, device=device)
    embeddings = None
    if trunk.embedding_source == "files":
        embeddings = torch.zeros(1, grid.frames, trunk.backbone.width, device=device)
    # The counter cannot see into every fused kernel.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.eval().detect(audio, valid, embeddings)
    return round(counter.get_total_flops() / 2 * 10 * grid.sample_rate / grid.samples)
