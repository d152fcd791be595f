"""Checkpoints as the authors' training writes them, with made-up weights.

The names are theirs, from rates.tsv, and the sizes are those of our presets. A wrong size gives other weights, so the
outputs would differ from theirs.
"""

import csv
import functools
import re
from pathlib import Path

from pmam_plugin.config import load_config
from pmam_plugin.models.backbones.passt import Passt
from pmam_plugin.models.building import add_heads, build_trunk
from pmam_plugin.models.convert.released import renamed
from reference.weights import value

RATES = list(csv.DictReader(Path(__file__).with_name("rates.tsv").read_text().splitlines(), delimiter="\t"))
CLASSES, PROTOTYPES, LORA_RANK = 10, 30, 8
# What our detectors lack or keep in another form, by how its name ends.
THEIR_SHAPES = {
    r"merge_weight": (1,),
    r"mask_token": (1, 1, 384),
    r"mlm_mlp\.0\.weight": (384, 384),
    r"mlm_mlp\.2\.weight": (768, 384),
    r"f_att_token": (1, 1, 768),
    r"frequency_att\.in_proj_weight": (3 * 768, 768),
    r"frequency_att\.out_proj\.weight": (768, 768),
    r"head\.0\.weight": (768,),
    r"head(\.1|_dist)\.weight": (527, 768),
}


@functools.cache
def _our_shapes(preset):
    model = add_heads(build_trunk(load_config(preset).model, backbone=Passt()), list(map(str, range(CLASSES))))
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def _shape(name, preset, outputs):
    if parts := re.fullmatch(r"(.*)(bias|running_mean|running_var|lora_A|lora_B)", name):
        weight = _shape(f"{parts[1]}weight", preset, outputs)
        return {"lora_A": (LORA_RANK, weight[-1]), "lora_B": (weight[0], LORA_RANK)}.get(parts[2], weight[:1])
    for ending, shape in THEIR_SHAPES.items():
        if re.search(f"{ending}$", name):
            return shape
    ours = _our_shapes(preset)[renamed(name)]
    if renamed(name).startswith("heads."):
        return (outputs, ours[1])
    if name.endswith(("linear.weight", "pos_bias_u", "pos_bias_v")):  # ours have further axes of length 1
        return tuple(size for size in ours if size > 1)
    return ours


def state_dict(kind):
    """That of pmam_pretrained, pmam_finetuned or matsed_finetuned."""
    phase, outputs = ("pretrain", PROTOTYPES) if kind == "pmam_pretrained" else ("full", CLASSES)
    preset = "mat_sed" if kind == "matsed_finetuned" else "pmam_released"
    names = [row["name"] for row in RATES if row[phase] != "-"]
    if preset == "mat_sed":
        names = [name for name in names if not name.startswith(("cnn", "transformer_projector", "f_pool", "merge"))]
    norms = [name.removesuffix("weight") for name in names if re.search(r"batchnorm\d+\.weight", name)]
    names += [norm + statistic for norm in norms for statistic in ("running_mean", "running_var")]
    state = {name: value(name, *_shape(name, preset, outputs)) for name in names}
    return state | {f"{norm}num_batches_tracked": value("num_batches_tracked") for norm in norms}
