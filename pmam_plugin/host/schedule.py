"""Our fine-tuning settings under the stock trainer: each is honoured, or refused if the user gave it."""

import fnmatch

from pmam_plugin.config import Config
from pmam_plugin.config.common import Tree
from pmam_plugin.errors import InputError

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
_STOCK_SCHEDULE = ("n_epochs", "n_epochs_warmup", "epoch_decay", "const_max")
_OUR_SCHEDULE = tuple(f"finetune.*.{key}" for key in ("epochs", "warmup*", "decay*", "consistency", "ramp*"))
_STOCK_DECIDES = (
    "finetune*",
    "postprocess*",
    "selection*",
    "classes",
    "student_continues",
    "self_training_rounds",
    "runtime.nodes",
    "runtime.cpu_processes",
)
_HONOURED = (
    *_OUR_SCHEDULE,
    *(f"finetune.{key}" for key in ("batch.*", "ema", "validate_every", "classifier*", "*.steps_per_epoch", "*rate")),
    *(f"finetune.full.{key}" for key in ("top_blocks*", "layer_decay", "weight_decay", "max_gradient_norm")),
)


def refuse_what_would_be_ignored(config: Config) -> None:
    """The stock trainer keeps its own losses, augmentation, selection and median filters."""
    # It tunes no post-processing, so asking for none is honoured.
    untuned = [f"postprocess.{method}.*" for method, one in config.postprocess.items() if not (one.tune or one.fixed)]
    ignored = [key for key in sorted(config.by_hand) if _matches(key, _STOCK_DECIDES)]
    if ignored := [key for key in ignored if not _matches(key, (*_HONOURED, *untuned))]:
        raise InputError(
            f"The baseline's trainer cannot honour {', '.join(ignored)}. Change its own config, or use "
            "recipes/dcase2024_pmam."
        )
    if (config.runtime.gpus or 0) > 1:
        raise InputError("The baseline's trainer takes one GPU at most. For more, use recipes/dcase2024_pmam.")
    steps_per_epoch(config)


def follows_our_schedule(training: Tree, config: Config) -> bool:
    """The preset's epochs and ramps hold, unless the user changed the stock config's and none of ours."""
    changed_theirs = any(training[key] != STOCK_DEFAULTS[key] for key in _STOCK_SCHEDULE)
    return not changed_theirs or any(_matches(key, _OUR_SCHEDULE) for key in config.by_hand)


def adapted_training(training: Tree, config: Config, *, fast_dev_run: bool = False) -> Tree:
    """The stock config's `training` block. A value of ours wins if it was given by hand, or if theirs was not."""
    settings = config.finetune
    ours = {
        "batch_size": ("finetune.batch", [getattr(settings.batch, split) for split in BATCH_ORDER]),
        "validation_interval": ("finetune.validate_every", settings.validate_every),
        "ema_factor": ("finetune.ema", settings.ema),
    }
    adapted = dict(training)
    for key, (setting, value) in ours.items():
        if config.is_given_by_hand(setting) or training[key] == STOCK_DEFAULTS[key]:
            adapted[key] = value
    if config.is_given_by_hand("finetune.full.max_gradient_norm"):
        adapted["gradient_clip"] = settings.full.max_gradient_norm or 0
    if follows_our_schedule(training, config):
        # From `epoch_decay` on, the recipe takes `const_max` as it is, and our trainer sets that at each step.
        adapted |= {"n_epochs": settings.head.epochs + settings.full.epochs, "epoch_decay": 0}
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


def steps_per_epoch(config: Config) -> int | None:
    """The most steps in an epoch, if the user gave that. A preset's own number is for our trainer's pools."""
    phases = {name: getattr(config.finetune, name) for name in ("head", "full")}
    if not any(config.is_given_by_hand(f"finetune.{name}.steps_per_epoch") for name in phases):
        return None
    steps = {phase.steps_per_epoch for phase in phases.values() if phase.epochs}
    if len(steps) > 1:
        raise InputError("Under the baseline's trainer, finetune.head and finetune.full need the same steps_per_epoch.")
    return steps.pop()


def _matches(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)
