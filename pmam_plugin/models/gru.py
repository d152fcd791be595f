"""The CRNNs' recurrent layers."""

from torch import Tensor, nn

from pmam_plugin.hardware import full_precision
from pmam_plugin.kernels.recurrence import run_gru
from pmam_plugin.kernels.switch import is_on


class BidirectionalGru(nn.Module):
    """`[B,T,D]` to `[B,T,2*width]`. The recurrence is in fp32, as rounding would add up."""

    def __init__(self, inputs: int, width: int, layers: int) -> None:
        super().__init__()
        self.rnn = nn.GRU(inputs, width, layers, batch_first=True, bidirectional=True)

    def forward(self, frames: Tensor) -> Tensor:
        if is_on("gru") and frames.is_cpu:
            return run_gru(self.rnn, frames)
        with full_precision(frames):
            return self.rnn(frames.float())[0]
