"""A pretrained trunk in the place of the stock recipe's CRNN, with no other change to the recipe."""

from torch import Tensor

from pmam_plugin.config.decoding_settings import DecodeSettings
from pmam_plugin.errors import InputError
from pmam_plugin.host.stock_model import StockModel
from pmam_plugin.models.backbones.wrapped import Wrapped
from pmam_plugin.models.front_ends import BaselineMel
from pmam_plugin.models.pmam import Pmam, PmamTrunk


class StockStudent(StockModel):
    """Takes and gives what the stock `CRNN` does. It has no use for the recipe's embeddings.

    The recipe scales each clip's mel, and the trunk scales it again, which gives what it was pretrained on.

    Args:
        trunk: From `PmamTrunk.around`, with the baseline's mel.
        classes: Their number.
    """

    def __init__(self, trunk: PmamTrunk, classes: int) -> None:
        if not (isinstance(trunk.backbone, Wrapped) and isinstance(trunk.front_end, BaselineMel)):
            raise InputError(
                "The stock trainer gives the baseline's mel, so StockStudent needs a trunk from PmamTrunk.around with "
                "that front end. For a run's trunk, use train_pretrained.py --pmam_from RUN."
            )
        model = Pmam(trunk, [str(number) for number in range(classes)]).train()
        super().__init__(model, DecodeSettings(temperature=1, clip_score="ignore"), "fp32")

    def forward(  # type: ignore[override]
        self,
        mel: Tensor,
        pad_mask: Tensor | None = None,
        embeddings: Tensor | None = None,
        classes_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`mel[B,bands,M]` to probabilities `[B,C,T]` and `[B,C]`. The recipe never gives a `pad_mask`."""
        trunk = self.model.trunk
        mel_frames = trunk.grid.samples // trunk.front_end.hop
        frames = mel.shape[2] * trunk.front_end.hop // trunk.grid.hop
        if mel.shape[1] != trunk.front_end.bands or frames != trunk.grid.frames:
            raise InputError(
                f"The recipe gives a mel of {mel.shape[1]} bands and {mel.shape[2]} frames, but the trunk was made for "
                f"{trunk.front_end.bands} bands and {trunk.clip_seconds:g} s. Keep the stock config's feats, and give "
                "PmamTrunk.around its audio_max_len as clip_seconds."
            )
        return super().forward(mel[..., :mel_frames], None, classes_mask)
