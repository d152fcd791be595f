"""Our settings under the stock trainer: each is honoured, or refused if the user gave it."""

from collections.abc import Iterable

from pmam_plugin.config import Config, load_config
from pmam_plugin.config.common import Tree, flattened
from pmam_plugin.errors import InputError
from pmam_plugin.files import CONFIG

# The `training` block of the stock pretrained.yaml. A value that differs from these is the user's own.
STOCK_DEFAULTS: Tree = {
    "batch_size": [12, 6, 6, 12, 24],
    "n_epochs": 300,
    "n_epochs_warmup": 50,
    "epoch_decay": 100,
    "const_max": 2,
    "validation_interval": 10,
    "ema_factor": 0.999,
}
BATCH_ORDER = ("maestro", "synth", "strong", "weak", "unlabeled")


def _keys(group: str, names: str) -> list[str]:
    return [f"{group}.{name}" for name in names.split()]


_STOCK_SCHEDULE = ("n_epochs", "n_epochs_warmup", "epoch_decay", "const_max")
_PHASE = "epochs warmup_epochs warmup warmup_start decay_epochs decay decay_strength consistency ramp ramp_epochs"
_OUR_SCHEDULE = [*_keys("finetune.head", _PHASE), *_keys("finetune.full", _PHASE)]

# What the user may give. A setting that is listed nowhere here is refused.
HONOURED = [
    *("seed", "embeddings", "start_from", "report"),
    "pretrain",  # all of it, as our own trainer does that part
    *_keys("model", "architecture backbone cnn context width projection frame_length feature_norm feature_dropout"),
    *_keys("model", "embed_once frequency_pooling pooling_heads tagging_branch tagging_heads"),
    *_keys("model.local_windows", "length inference_step layout"),
    *_keys("finetune", "ema validate_every classifier_bias classifiers_include_pooling"),
    *_keys("finetune.batch", " ".join(BATCH_ORDER)),
    *_keys("finetune.head", "rate steps_per_epoch"),
    *_keys("finetune.full", "rate steps_per_epoch classifier_rate backbone_rate top_blocks top_blocks_factor"),
    *_keys("finetune.full", "layer_decay weight_decay max_gradient_norm"),
    *_OUR_SCHEDULE,
    *_keys("decode", "temperature clip_score clip_threshold overlap"),
    *_keys("runtime", "gpus precision speedups accumulate workers inference_batch energy_country cache_dir"),
]
# These values ask for what the stock trainer does anyway.
_ALWAYS_SO: Tree = {
    "crops": False,
    "mixtures.per_clip": {},
    "model.padding": "silence",
    "model.local_windows": None,
    "finetune.self_training": False,
    "finetune.two_stage": False,
    "postprocess.median.tune": False,
    "postprocess.sebb.tune": False,
    "postprocess.sebb.candidates": {},
    "runtime.compile": False,
    "runtime.cuda_graph": False,
}
# The recipe scales no gradients, and always measures its energy.
_NEVER_SO: Tree = {"runtime.precision": "fp16", "runtime.energy_country": None}


def is_within(key: str, groups: Iterable[str]) -> bool:
    """Whether a dotted key is one of these, or lies inside one."""
    return any(f"{key}.".startswith(f"{group}.") for group in groups)


def refuse_what_would_be_ignored(config: Config) -> None:
    """The stock trainer keeps its own data, losses, augmentation, selection and median filters."""
    if ignored := [key for key in sorted(config.by_hand) if not _is_honoured(key, config.value_at(key))]:
        raise InputError(
            f"The baseline's trainer cannot honour {', '.join(ignored)}. Change its own config, or use "
            "recipes/dcase2024_pmam."
        )
    if config.start_from and (past := [key for key in config.by_hand if is_within(key, ["model", "pretrain"])]):
        refuse_changes(config, load_config(config.start_from / CONFIG), past, config.start_from, "It stays as it is.")
    steps_per_epoch(config)


def _is_honoured(key: str, value: object) -> bool:
    if (key, value) in _NEVER_SO.items():
        return False
    return is_within(key, HONOURED) or (key, value) in _ALWAYS_SO.items()


def refuse_changes(given: Config, stored: Config, keys: Iterable[str], origin: object, advice: str) -> None:
    """Refuse `given` if it differs in one of these keys from `stored`, the settings of the trained model `origin`."""
    for key in sorted(keys):
        if (wanted := given.value_at(key)) != (trained := stored.value_at(key)):
            raise InputError(f"{origin}: was trained with {key}={trained}, not {wanted}. {advice}")


def refuse_another_preset(preset: Config, stored: Config, changed: Iterable[str], origin: object) -> None:
    """Refuse a preset that `origin` was not trained with. `changed` are the keys that its run is known to have set."""
    exempt = ["seed", "runtime", "embeddings", "max_clips", *changed]
    keys = [key for key, _ in flattened(preset.model_dump()) if not is_within(key, exempt)]
    refuse_changes(preset, stored, keys, origin, "It keeps its own settings, so leave the preset out.")


def follows_our_schedule(training: Tree, config: Config) -> bool:
    """The preset's epochs and ramps hold, unless the user changed the stock config's and none of ours."""
    changed_theirs = any(training[key] != STOCK_DEFAULTS[key] for key in _STOCK_SCHEDULE)
    return not changed_theirs or any(key in _OUR_SCHEDULE for key in config.by_hand)


def our_schedule(config: Config) -> Tree:
    """The entries of the `training` block that leave the schedule to us."""
    epochs = config.finetune.head.epochs + config.finetune.full.epochs
    # From `epoch_decay` on, the recipe takes `const_max` as it is, and our trainer sets that at each step.
    return {"n_epochs": epochs, "epoch_decay": 0}


def adapted_training(training: Tree, config: Config, *, fast_dev_run: bool = False) -> Tree:
    """The stock config's `training` block. A value of ours wins if it was given by hand, or if theirs was not."""
    settings = config.finetune
    ours = {
        "batch_size": ("finetune.batch", [getattr(settings.batch, split) for split in BATCH_ORDER]),
        "validation_interval": ("finetune.validate_every", settings.validate_every),
        "ema_factor": ("finetune.ema", settings.ema),
    }
    adapted: Tree = training | {"seed": config.seed}
    for key, (setting, value) in ours.items():
        if config.is_given_by_hand(setting) or training[key] == STOCK_DEFAULTS[key]:
            adapted[key] = value
    if config.is_given_by_hand("finetune.full.max_gradient_norm"):
        adapted["gradient_clip"] = settings.full.max_gradient_norm or 0
    if follows_our_schedule(training, config):
        adapted |= our_schedule(config)
    adapted["validation_interval"] = min(adapted["validation_interval"], adapted["n_epochs"])

    parts = 1 if fast_dev_run else config.runtime.accumulate
    if any(size % parts for size in adapted["batch_size"]) or not all(adapted["batch_size"]):
        sizes = dict(zip(BATCH_ORDER, adapted["batch_size"], strict=True))
        raise InputError(
            f"The baseline's trainer takes clips from every split in each of a batch's {parts} part(s), which "
            f"{sizes} does not allow. Change finetune.batch or runtime.accumulate."
        )
    adapted["batch_size"] = [size // parts for size in adapted["batch_size"]]
    adapted["accumulate_batches"] = training["accumulate_batches"] * parts
    return adapted


def adapt_loading(stock: Tree, config: Config, *, evaluation: bool) -> None:
    """Put our settings for loading clips into the stock config. The evaluation set goes one clip at a time."""
    if config.runtime.workers is not None:
        stock["training"]["num_workers"] = config.runtime.workers
    if config.is_given_by_hand("runtime.inference_batch") and config.runtime.inference_batch and not evaluation:
        stock["training"]["batch_size_val"] = config.runtime.inference_batch
    if config.embeddings:
        stock["pretrained"] |= {"extracted_embeddings_dir": str(config.embeddings), "model": ""}


def steps_per_epoch(config: Config) -> int | None:
    """The most steps in an epoch, if the user gave that. A preset's own number is for our trainer's pools."""
    phases = {name: getattr(config.finetune, name) for name in ("head", "full")}
    if not any(config.is_given_by_hand(f"finetune.{name}.steps_per_epoch") for name in phases):
        return None
    steps = {phase.steps_per_epoch for phase in phases.values() if phase.epochs}
    if len(steps) > 1:
        raise InputError("Under the baseline's trainer, finetune.head and finetune.full need the same steps_per_epoch.")
    return steps.pop()
