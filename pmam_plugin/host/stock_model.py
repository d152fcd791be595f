"""PMAM in the shape that the stock trainer expects."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pmam_plugin.config.decoding_settings import DecodeSettings, PostprocessorSettings
from pmam_plugin.corpus import maestro
from pmam_plugin.evaluation.postprocess import Filter, Postprocessing
from pmam_plugin.evaluation.tuning import untuned_filters
from pmam_plugin.hardware import autocast, choose_precision
from pmam_plugin.models.network import Detection
from pmam_plugin.models.pmam import Pmam
from pmam_plugin.models.pooling import linear_softmax
from pmam_plugin.prediction import Detector, Scorer
from pmam_plugin.prediction.scorer import decode


class StockMel(nn.Module):
    """Our front end, with time last."""

    def __init__(self, model: Pmam) -> None:
        super().__init__()
        self.front_end = model.trunk.backbone.front_end

    def forward(self, audio: Tensor) -> Tensor:
        return self.front_end(audio).mT.contiguous()


class StockModel(nn.Module):
    """`mel[B,bands,M]` to probabilities `[B,C,T]` and `[B,C]`. In eval mode the frames are decoded as a Detector's."""

    def __init__(self, model: Pmam, decoding: DecodeSettings, precision: str = "auto") -> None:
        super().__init__()
        self.model = model
        self.decoding = decoding
        self.precision = precision

    def forward(
        self, mel: Tensor, embeddings: Tensor | None = None, classes_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        valid = torch.ones(len(mel), self.model.trunk.grid.frames, dtype=torch.bool, device=mel.device)
        trunk = self.model.trunk
        precision = choose_precision(self.precision, mel.device)
        with autocast("fp32" if precision == "fp16" else precision, mel.device):  # the recipe scales no gradients
            if embeddings is not None:
                embeddings = trunk.align(embeddings.mT)
            elif trunk.embedding_source:  # the recipe hands over only the mel, so the frozen backbone gets its mixup
                with torch.no_grad():
                    embeddings = trunk.align(trunk.backbone.embed_mel(mel.mT).float())
            logits = self.model.frame_logits(mel.mT, valid, embeddings, local_windows=not self.training)
        frames = logits.sigmoid() if self.training else decode(Detection(logits), valid, self.decoding)
        clip = linear_softmax(logits.sigmoid(), valid).clamp(max=1)
        if classes_mask is not None:
            frames, clip = frames * classes_mask[:, None], clip * classes_mask
        return frames.mT, clip


def stock_detector(scorer: Scorer, median_frames: Sequence[int]) -> Detector:
    """With the recipe's median filters, and cSEBB at its defaults."""
    classes, grid = scorer.model.classes, scorer.grid
    medians = {
        name: Filter("median", {"length": frames * grid.hop / grid.sample_rate})
        for name, frames in zip(classes, median_frames, strict=True)
    }
    boxes = untuned_filters("sebb", PostprocessorSettings(), classes, maestro.CLASSES)
    thresholds = dict.fromkeys(classes, 0.5)
    return Detector(
        [scorer], {"median": Postprocessing(medians, thresholds), "sebb": Postprocessing(boxes, thresholds)}
    )
