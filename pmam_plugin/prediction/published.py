"""PretrainedSED's detectors of AudioSet's 447 strong classes, run as that project's inference.py runs them."""

import ast
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pmam_plugin.config.decoding_settings import DecodeSettings
from pmam_plugin.config.model import BackboneSettings, LinearSettings
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.postprocess import Filter, Postprocessing
from pmam_plugin.models.building import add_heads, build_trunk
from pmam_plugin.models.convert.checkpoints import download_checkpoint, read_checkpoint
from pmam_plugin.models.convert.pretrained_sed import download_published, under
from pmam_plugin.prediction.scorer import Scorer

DETECTORS = ("ATST-F_strong_1", "BEATs_strong_1")
_ANY_PUBLISHED = re.compile(r"(ATST-F|BEATs|ASIT|fpasst|M2D|frame_mn\d+)_(strong_\d|weak|ssl)")
# A weight that tells which backbone a checkpoint has.
_BACKBONES = {
    "model.atst.pos_embed": "atst",
    "model.model.post_extract_proj.weight": "beats",
    "model.beats.post_extract_proj.weight": "beats",
}

# The checkpoints do not name their classes. This file does, in the order of the classifier's rows.
CLASSES_URL = (
    "https://raw.githubusercontent.com/fschmid56/PretrainedSED/1aa47e482f7e89904cba2338999345025d8b4e36"
    "/data_util/audioset_classes.py"
)
CLASSES_SHA256 = "771adb63768b349171a1668b4b0c2f932f6db1b21e10450c7e9136c0397e076f"

FRAME_LENGTH = 0.04
DECODING = DecodeSettings(temperature=1, clip_score="ignore", overlap=0)
MEDIAN = Filter("median", {"length": 0.36})  # nine frames
THRESHOLD = 0.2  # their script prints the events at 0.1, 0.2 and 0.5


def is_published_name(model: str | Path) -> bool:
    """Whether this is the name of one of their checkpoints, and of nothing on disk."""
    return bool(_ANY_PUBLISHED.fullmatch(str(model))) and not Path(model).exists()


def is_pretrained_sed(checkpoint: Any) -> bool:
    """Whether a checkpoint is laid out as theirs are, whatever its backbone."""
    return isinstance(checkpoint, Mapping) and any(str(name).startswith("model.") for name in checkpoint)


def read_detector(weights: str | Path) -> tuple[list[Scorer], dict[str, Postprocessing]]:
    """The arguments of a `Detector`, from one of their files or from its published name."""
    name = Path(weights).stem
    if _ANY_PUBLISHED.fullmatch(name) and name not in DETECTORS:
        cause = "we do not have its architecture" if "strong" in name else "it was not trained to detect events"
        raise InputError(f"{weights}: {cause}. Of PretrainedSED's checkpoints, take {' or '.join(DETECTORS)}.")
    state = download_published(name) if is_published_name(weights) else read_checkpoint(weights)
    backbone = next((backbone for weight, backbone in _BACKBONES.items() if weight in state), None)
    if backbone is None or under("seq_model.", state):
        raise InputError(f"{weights}: not PretrainedSED's ATST-F or BEATs with a linear classifier.")
    classes = download_checkpoint(CLASSES_URL, _read_classes)
    backbone_settings = BackboneSettings(name=backbone, weights=str(weights))
    network = add_heads(build_trunk(LinearSettings(backbone=backbone_settings, frame_length=FRAME_LENGTH)), classes)
    try:
        network.heads["frames"].load_state_dict(under("strong_head.", state))
    except RuntimeError as error:
        raise InputError(f"{weights}: has no classifier of AudioSet's {len(classes)} strong classes.") from error
    postprocessing = Postprocessing(dict.fromkeys(classes, MEDIAN), dict.fromkeys(classes, THRESHOLD))
    return [Scorer(network.eval(), DECODING)], {"median": postprocessing}


def _read_classes(path: Path) -> list[str]:
    """The list that the file begins with. It is read as data, and nothing in the file is run."""
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != CLASSES_SHA256:
        raise InputError(f"{path}: not PretrainedSED's list of classes.")
    assignment = ast.parse(content).body[0]
    assert isinstance(assignment, ast.Assign)
    return list(ast.literal_eval(assignment.value))
