from torch import nn

from pmam_plugin.models.backbones import Backbone
from pmam_plugin.models.front_ends import WhisperMel


class Toy(Backbone):
    def __init__(self, width=48):
        super().__init__(width=width)  # a saved model is rebuilt from these keywords
        self.width, self.front_end = width, WhisperMel(bands=64)
        self.layers = nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, width))

    def layer_groups(self):  # LoRA adapts the linear layers of the last ones
        return [self.layers]

    def forward(self, mel):  # [B, mel frames, 64] to [B, steps, width]
        return self.layers(mel)
