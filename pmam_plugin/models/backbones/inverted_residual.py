"""The block that EfficientNet and BirdNET are built of, with its weights under timm's names."""

from torch import Tensor, nn

from pmam_plugin.kernels.depthwise import DepthwiseConv


class SqueezeExcite(nn.Module):
    """Gates each channel by the means of all of them."""

    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        self.conv_reduce = nn.Conv2d(channels, squeezed, 1)
        self.act = nn.SiLU(inplace=True)
        self.conv_expand = nn.Conv2d(squeezed, channels, 1)

    def forward(self, maps: Tensor) -> Tensor:
        means = maps.mean((2, 3), keepdim=True)
        return maps * self.conv_expand(self.act(self.conv_reduce(means))).sigmoid()


class InvertedResidual(nn.Sequential):
    """Widens the maps, filters each channel, gates it, and narrows them again (Sandler et al., CVPR 2018).

    Args:
        inputs: The channels that come in.
        hidden: Those in between. If they are no more, the first step is left out.
        outputs: Those that go out.
        squeezed: The width of the gate, or 0 for none.
        kernel: The filter's size.
        stride: Its stride.
        batch_norm: False gives each convolution a bias instead, for weights that have their norms folded in.
    """

    def __init__(
        self, inputs: int, hidden: int, outputs: int, squeezed: int, kernel: int, stride: int, batch_norm: bool = True
    ) -> None:
        super().__init__()
        self.adds_input = stride == 1 and inputs == outputs
        bias = not batch_norm
        convolutions: dict[str, nn.Conv2d] = {}
        if hidden > inputs:
            convolutions["conv_pw"] = nn.Conv2d(inputs, hidden, 1, bias=bias)
        convolutions["conv_dw"] = DepthwiseConv(hidden, hidden, kernel, stride, kernel // 2, groups=hidden, bias=bias)
        convolutions["conv_pwl" if hidden > inputs else "conv_pw"] = nn.Conv2d(hidden, outputs, 1, bias=bias)
        for number, (name, convolution) in enumerate(convolutions.items(), 1):
            self.add_module(name, convolution)
            if batch_norm:
                self.add_module(f"bn{number}", nn.BatchNorm2d(convolution.out_channels))
            if number < len(convolutions):
                self.add_module(f"act{number}", nn.SiLU(inplace=True))
            if name == "conv_dw" and squeezed:
                self.add_module("se", SqueezeExcite(hidden, squeezed))

    def forward(self, maps: Tensor) -> Tensor:
        changed = super().forward(maps)
        return changed + maps if self.adds_input else changed
