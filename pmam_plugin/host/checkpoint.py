"""A checkpoint of the stock baseline, of the PMAM authors or of PretrainedSED, as one of our models."""

from pathlib import Path
from typing import Any

from torch import Tensor

from pmam_plugin.config import load_config
from pmam_plugin.config.decoding_settings import DecodeSettings
from pmam_plugin.config.model import BackboneSettings, CnnSettings, CrnnSettings, PmamSettings
from pmam_plugin.corpus import maestro
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.postprocess import Postprocessing
from pmam_plugin.evaluation.selection import DESED_CLASSES
from pmam_plugin.evaluation.tuning import untuned_filters
from pmam_plugin.host.stock_model import stock_detector
from pmam_plugin.models.backbones.passt import Passt
from pmam_plugin.models.building import add_heads, build_trunk
from pmam_plugin.models.convert.checkpoints import read_checkpoint
from pmam_plugin.models.convert.pretrained_sed import under
from pmam_plugin.models.convert.released import convert_state, released_state, renamed
from pmam_plugin.prediction import Detector, Scorer
from pmam_plugin.prediction.published import is_pretrained_sed, is_published_name, read_detector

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


def load_checkpoint(path: str | Path, model: str = "teacher", beats: str | Path | None = None) -> Detector:
    """A checkpoint of PretrainedSED, of the PMAM authors' PMAM or MAT-SED, or else as `load_stock_checkpoint`."""
    checkpoint = None if is_published_name(path) else read_checkpoint(path)
    released = released_state(checkpoint)
    if not (released or is_published_name(path) or is_pretrained_sed(checkpoint)):
        return _from_stock(checkpoint, path, model, beats)
    if model != "teacher" or beats:
        raise InputError(f"{path}: holds one whole network, so there is no model to choose and no BEATs to add.")
    return _from_released(released, path) if released else Detector(*read_detector(path))


def load_stock_checkpoint(path: str | Path, model: str = "teacher", beats: str | Path | None = None) -> Detector:
    """The `teacher` or the `student`. With `beats`, BEATs' checkpoint, it needs no stored embeddings."""
    return _from_stock(read_checkpoint(path), path, model, beats)


def _from_released(state: dict[str, Tensor], path: str | Path) -> Detector:
    if "mask_token" in state:
        raise InputError(f"{path}: is from pretraining, and has no trained classifier. Convert best_teacher.pt.")
    released = load_config("pmam_released")
    settings = released.model if "merge_weight" in state else load_config("mat_sed").model
    assert isinstance(settings, PmamSettings) and isinstance(released.model, PmamSettings)
    settings = settings.model_copy(update={"local_windows": released.model.local_windows})
    network = add_heads(build_trunk(settings, backbone=Passt()), DESED_CLASSES)
    try:
        network.load_state_dict(convert_state(state, settings))
    except (KeyError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{path}: not the published PMAM or MAT-SED network for DESED's ten classes ({error!r:.300})"
        ) from error
    thresholds = dict.fromkeys(DESED_CLASSES, 0.5)
    postprocessing = {
        method: Postprocessing(untuned_filters(method, chosen, DESED_CLASSES, ()), thresholds)
        for method, chosen in released.postprocess.items()
    }
    return Detector([Scorer(network.eval(), released.decode)], postprocessing)


def _from_stock(checkpoint: Any, path: str | Path, model: str, beats: str | Path | None) -> Detector:
    if model not in ("teacher", "student"):
        raise InputError(f"A checkpoint holds a teacher and a student, but no '{model}'.")
    try:
        stock = checkpoint["hyper_parameters"]
        if "pmam" in stock:
            raise InputError(f"{path}: was trained with --pmam. Its model is the pmam_model folder beside it.")
        trunk = build_trunk(_settings(stock, beats, path), stock["data"]["audio_max_len"])
        network = add_heads(trunk, DESED_CLASSES + maestro.CLASSES)
        state = {name: value for name, value in network.state_dict().items() if name.startswith("trunk.embedder.")}
        for name, value in under(f"sed_{model}.", checkpoint["state_dict"]).items():
            if not name.endswith(("total_ops", "total_params")):  # thop's leftovers
                ours = renamed(name, _RENAMES)
                state[ours] = value[..., None, None] if ours.endswith("gate.weight") else value
        network.load_state_dict(state)
        scorer = Scorer(network.eval(), DecodeSettings(temperature=1, clip_score="ignore"))
        return stock_detector(scorer, stock["net"]["median_filter"])
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path}: not a checkpoint of the 2024 baseline's CRNN ({error!r:.300})") from error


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
