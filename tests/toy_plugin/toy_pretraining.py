import torch

from pmam_plugin import pipeline
from pmam_plugin.config import load_config
from pmam_plugin.models.backbones import BACKBONES, Backbone
from pmam_plugin.models.front_ends import WhisperMel
from pmam_plugin.models.storage import load_trunk


class Mine(Backbone):
    width = 48

    def __init__(self):
        super().__init__()
        self.front_end, self.encoder = WhisperMel(bands=64), torch.nn.GRU(64, 48, batch_first=True)

    def forward(self, mel):
        return self.encoder(mel)[0]


def pretrain_mine(data_file, out, *overrides):
    BACKBONES["mine"] = Mine
    config = load_config("demo", ["model.backbone.name=mine", "pretrain.lora=null", *overrides])
    pipeline.run(config, data_file, out, pretrain_only=True)
    return load_trunk(out / "trunk")  # .backbone.encoder is yours, pretrained; .context is the Transformer
