"""A checkpoint of the stock baseline as one of our models."""

import re
from pathlib import Path
from typing import Any

from pmam_plugin.config.decoding_settings import DecodeSettings
from pmam_plugin.config.model import BackboneSettings, CnnSettings, CrnnSettings
from pmam_plugin.corpus import maestro
from pmam_plugin.errors import InputError
from pmam_plugin.host.export import stock_detector
from pmam_plugin.models.building import add_heads, build_trunk
from pmam_plugin.models.checkpoints import read_checkpoint
from pmam_plugin.prediction import Detector, Scorer

DESED_CLASSES = (
    "Alarm_bell_ringing", "Blender", "Cat", "Dishes", "Dog", "Electric_shaver_toothbrush", "Frying", "Running_water",
    "Speech", "Vacuum_cleaner",
)  # fmt: skip
_FIXED: dict[str, dict[str, Any]] = {
    "feats": {"n_mels": 128, "n_window": 2048, "hop_length": 256, "sample_rate": 16_000, "f_min": 0, "f_max": 8000},
    "scaler": {"statistic": "instance", "normtype": "minmax", "dims": [1, 2]},
    "data": {"net_subsample": 4},
    "net": {"use_embeddings": True, "aggregation_type": "pool1d", "attention": True},
}
_RENAMES = {
    r"cnn\.cnn\.conv(\d+)": r"trunk.cnn.layers.\1.0",
    r"cnn\.cnn\.batchnorm(\d+)": r"trunk.cnn.layers.\1.1",
    r"cnn\.cnn\.(?:glu|cg)(\d+)\.linear": r"trunk.cnn.layers.\1.2.gate",
    r"cat_tf": "trunk.merge",
    r"rnn": "trunk.recurrent",
    r"dense_softmax": "heads.attention",
    r"dense": "heads.frames",
}
_ACTIVATIONS: dict[str, Any] = {"glu": "glu", "cg": "context_gating", "relu": "relu"}


def load_stock_checkpoint(path: str | Path, model: str = "teacher", beats: str | Path | None = None) -> Detector:
    """The `teacher` or the `student`. With `beats`, BEATs' checkpoint, it needs no stored embeddings."""
    if model not in ("teacher", "student"):
        raise InputError(f"A checkpoint holds a teacher and a student, but no '{model}'.")
    checkpoint = read_checkpoint(path)
    try:
        stock, prefix = checkpoint["hyper_parameters"], f"sed_{model}."
        if "pmam" in stock:
            raise InputError(f"{path}: was trained with --pmam. Its model is the pmam_model folder beside it.")
        network = add_heads(
            build_trunk(_settings(stock, beats, path), stock["data"]["audio_max_len"]), DESED_CLASSES + maestro.CLASSES
        )
        state = {name: value for name, value in network.state_dict().items() if name.startswith("trunk.embedder.")}
        for name, value in checkpoint["state_dict"].items():
            if name.startswith(prefix) and not name.endswith(("total_ops", "total_params")):  # thop's leftovers
                ours = _renamed(name.removeprefix(prefix))
                state[ours] = value[..., None, None] if ours.endswith("gate.weight") else value
        network.load_state_dict(state)
        scorer = Scorer(network.eval(), DecodeSettings(temperature=1, clip_score="ignore"))
        return stock_detector(scorer, stock["net"]["median_filter"])
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path}: not a checkpoint of the 2024 baseline's CRNN ({error!r:.300})") from error


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(rf"^{pattern}(?=\.)", replacement, name)
    return name


def _settings(stock: dict[str, Any], beats: str | Path | None, path: str | Path) -> CrnnSettings:
    net = stock["net"]
    layout = {key: [value] * len(net["nb_filters"]) for key, value in (("padding", 1), ("stride", 1))}
    for section, fixed in (*_FIXED.items(), ("net", layout)):
        for key, value in fixed.items():
            if stock[section][key] != value:
                raise InputError(f"{path}: has {section}.{key} = {stock[section][key]}; only {value} is supported.")
    stored = BackboneSettings(name="stored", options={"width": net["embedding_size"]})
    return CrnnSettings(
        backbone=BackboneSettings(name="beats", weights=str(beats)) if beats else stored,
        cnn=CnnSettings(
            channels=net["nb_filters"],
            pooling=net["pooling"],
            activation=_ACTIVATIONS[net["activation"].lower()],
            dropout=net["dropout"],
            momentum=0.99,
        ),
        recurrent_layers=net.get("n_layers_RNN", 2),  # the stock network never reads its config's `rnn_layers`
        recurrent_width=net["n_RNN_cell"],
        dropout=net["dropout"],
    )
