"""All of PMAM's pretraining in one call, for a trunk and a dataset of your own."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.loggers import Logger
from torch.utils.data import Dataset

from pmam_plugin.config import Config, load_config
from pmam_plugin.config.loading import PRESETS
from pmam_plugin.data.clip_arrays import ShardedArrays, WithArrays
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.data.waveforms import WaveformClips
from pmam_plugin.errors import InputError
from pmam_plugin.kernels.switch import speedups
from pmam_plugin.models.pmam import PmamTrunk
from pmam_plugin.models.storage import copy_state
from pmam_plugin.prototypes.diagnosis import count_alive, prototype_usage
from pmam_plugin.training.cluster.processes import Cluster
from pmam_plugin.training.inference import fit_position_norm, statistics_batches, store_arrays
from pmam_plugin.training.loop import fit
from pmam_plugin.training.losses import OBJECTIVES
from pmam_plugin.training.masked_prediction import MaskedPrediction, pretraining_pools
from pmam_plugin.training.pseudo_labels import PseudoLabeller

_GROUPS = ("seed", "pretrain", "runtime")
_NEED_A_RUN = (
    *(f"pretrain.{name}" for name in ("later_rounds", "split_shares", "target", "cache_frozen")),
    *(f"runtime.{name}" for name in ("cpu_processes", "nodes", "energy_country", "cache_dir")),
)


def pretrain(
    trunk: PmamTrunk, waveforms: Dataset[Any], sample_rate: int, *overrides: str, logger: Logger | None = None
) -> None:
    """Section III-C of the paper, on one device: fit prototypes and train by masked prediction, in turn.

    Args:
        trunk: Such as `PmamTrunk.around(module)`. It is changed in place, and left on the CPU.
        waveforms: Each item is a mono waveform of any length, or a tuple that begins with one.
        sample_rate: Theirs, in hertz. They are resampled to the front end's.
        overrides: Lines such as `pretrain.epochs=10`, for `seed`, `pretrain` and `runtime`.
        logger: One of Lightning's loggers.
    """
    config = load_config(PRESETS / "parts" / "own_module.yaml", overrides)
    _check(config)
    settings = config.pretrain
    cluster = Cluster(config.runtime, logger)
    with tempfile.TemporaryDirectory() as folder, speedups(config.runtime.speedups):
        cluster.log_device()
        clips = WaveformClips(waveforms, sample_rate, trunk.grid, Path(folder, "audio"))
        positions = range(len(clips))
        drawn = pretraining_pools({"unlabeled": positions}, settings)
        labels = ShardedArrays(Path(folder), "pseudo")
        torch.manual_seed(config.seed)
        _fit_new_batch_norms(cluster, trunk, clips, config.seed)
        if trunk.settings.feature_norm == "position":
            fit_position_norm(cluster, trunk, clips, positions, config.seed)
        for number in range(1, settings.iterations + 1):
            labeller = PseudoLabeller(trunk, settings, number, cluster)
            prototypes = labeller.fit_prototypes(clips, positions, config.seed)
            store_arrays(cluster, clips, positions, labels, partial(labeller.label, prototypes))
            count_alive(prototype_usage(labels, len(clips)))

            labelled = WithArrays(clips, {"pseudo": labels})
            plan = BatchPlan(drawn.pools, seed=config.seed * settings.iterations + number)
            phase = MaskedPrediction(trunk, prototypes.means, settings, labelled, plan, drawn.held_out)
            fit(phase, cluster, label=f"pretrain-{number}")


def _fit_new_batch_norms(cluster: Cluster, trunk: PmamTrunk, clips: WaveformClips, seed: int) -> None:
    """With their initial statistics, a CNN's frames differ only by position, which the prototypes would then follow."""
    norms = [module for module in trunk.backbone.modules() if getattr(module, "num_batches_tracked", None) is not None]
    if all(norm.num_batches_tracked for norm in norms):
        return
    trained = {norm: copy_state(norm) for norm in norms if norm.num_batches_tracked}
    trunk.to(cluster.device)
    batches = statistics_batches(cluster, clips, range(len(clips)), seed)
    torch.optim.swa_utils.update_bn((trunk.mel(batch.audio) for batch in batches), trunk.backbone)
    for norm, state in trained.items():  # `update_bn` resets those too
        norm.load_state_dict(state)


def _check(config: Config) -> None:
    """Refuse at once what would be ignored, or would fail only after the prototypes are fitted."""
    for key in sorted(config.by_hand):
        if key.partition(".")[0] not in _GROUPS or key.startswith(_NEED_A_RUN):
            raise InputError(f"pretrain() cannot honour {key}. It is for `pmam run` and `pipeline.run`.")
    if (config.runtime.gpus or 0) > 1:
        raise InputError("pretrain() takes one GPU at most. For more, use `pmam run` or `pipeline.run`.")
    OBJECTIVES[config.pretrain.objective]
