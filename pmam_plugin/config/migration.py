"""How today's settings relate to those in the config.yaml and the stage fingerprints of an earlier run.

A new setting's default does what earlier releases did, so a stored run needs no value for it and keeps its stages.
"""

from pathlib import Path
from typing import Any

from pmam_plugin.config.common import Settings, Tree
from pmam_plugin.errors import InputError

CONFIG_FORMAT = 2  # of a run's config.yaml. Format 1 had no `format` key, and no `data` block.

# The settings of format 1, by group. This table never changes.
_PHASE = "epochs steps_per_epoch warmup_epochs warmup decay_epochs decay rate weight_decay max_gradient_norm"
_FORMAT_1 = {
    "Config": "seed classes max_clips embeddings start_from model mixtures pretrain finetune decode postprocess report "
    "runtime",
    "PmamSettings": "architecture backbone feature_norm embed_once feature_dropout pooling_heads tagging_branch cnn "
    "width frame_length context local_windows",
    "CrnnSettings": "architecture backbone feature_norm cnn recurrent_layers recurrent_width dropout dropped_stretch",
    "BackboneSettings": "name weights options",
    "CnnSettings": "name channels pooling activation dropout momentum",
    "ContextSettings": "name blocks heads mlp_ratio convolution_frames",
    "LocalWindowSettings": "length teacher_step inference_step",
    "MixtureSettings": "per_clip speed equaliser_db",
    "PretrainSettings": f"{_PHASE} iterations backbone_rate batch_size target prototypes mask lora cache_frozen "
    "predictor_layers objective temperature tagging_weight augment",
    "PrototypeSettings": "name count sample_frames pca max_iterations",
    "MaskSettings": "ratio block random_share kept_share",
    "LoraSettings": "blocks rank alpha",
    "AugmentSettings": "shift mixup mixup_beta mixup_domain mixup_unlabelled filter_shape filter_db filter_bands "
    "filter_min_bins warp",
    "FinetuneSettings": "batch head full ema teacher_dropout weak_weight weak_from_strong weak_consistency_weight "
    "tagging_weight augment two_stage self_training validate_every",
    "BatchSettings": "strong synth weak unlabeled maestro",
    "HeadPhaseSettings": f"{_PHASE} consistency ramp ramp_epochs",
    "FullPhaseSettings": f"{_PHASE} consistency ramp ramp_epochs classifier_rate backbone_rate top_blocks "
    "top_blocks_factor",
    "DecodeSettings": "temperature clip_score clip_threshold",
}
_NOT_SETTINGS = ("format", "pretrained", "choices")


def is_stored_config(tree: Tree) -> bool:
    """Whether a run wrote these settings, in which case they are complete."""
    return "format" in tree or tree.keys() - {"data"} == set(_FORMAT_1["Config"].split())


def migrated(tree: Tree, path: Path) -> Tree:
    """Settings that do today what those in a run's config.yaml did. Format 1 selected by PSDS1 alone."""
    if tree.get("format", 1) not in range(1, CONFIG_FORMAT + 1):
        raise InputError(f"{path}: format {tree['format']} needs a newer pmam_plugin; this one reads {CONFIG_FORMAT}.")
    return {"selection": {"score": "psds1"}} | {key: value for key, value in tree.items() if key not in _NOT_SETTINGS}


def fingerprinted(settings: Settings) -> dict[str, Any]:
    """The settings for stages' fingerprints. One that is later than format 1 is left out while it has its default."""
    kind = type(settings)
    original = _FORMAT_1.get(kind.__name__, "").split()
    tree = {}
    for name, plain in settings.model_dump().items():
        value = getattr(settings, name)
        if name in original or value != kind.model_fields[name].default:
            tree[name] = fingerprinted(value) if isinstance(value, Settings) else plain
    return tree
