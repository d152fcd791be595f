"""The rest of the pipeline, each beside its peer where one can be installed. Times are in seconds."""

import logging
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import scipy.ndimage
import sed_scores_eval
import soundfile
import torch
from steps import CLASSES, Bench, peak_gigabytes
from timing import fastest

from pmam_plugin import pipeline, prediction
from pmam_plugin.config import load_config
from pmam_plugin.demo import make_corpus
from pmam_plugin.evaluation.metrics.psds import PSDS1, PSDS2
from pmam_plugin.evaluation.metrics.summary import psds
from pmam_plugin.evaluation.postprocess import Filter, Postprocessing, postprocess
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.evaluation.selection import Criterion
from pmam_plugin.evaluation.tuning import candidate_filters, tune_filters, tune_thresholds
from pmam_plugin.hardware import choose_device
from pmam_plugin.kernels.allocator import reuse_freed_memory
from pmam_plugin.labels.events import Event
from pmam_plugin.models.building import add_heads, build_trunk
from pmam_plugin.prediction import Detector, Scorer
from pmam_plugin.prototypes.clustering import GaussianMixture
from pmam_plugin.training.augment import Augmenter

Figures = dict[str, float]


def gmm(_: Path) -> Figures:
    """30 full covariances on 20,000 frames of 768 dimensions: a k-means start and two iterations, in fp32."""
    from sklearn.mixture import GaussianMixture as SklearnMixture

    reuse_freed_memory()
    torch.manual_seed(0)
    frames = (
        (torch.randn(30, 768)[torch.randint(30, (20_000,))] * 0.2 + torch.randn(20_000, 768))
        @ torch.randn(768, 768)
        / 28
    )
    on_device = frames.to(choose_device())
    ours = GaussianMixture(30, 768, max_iterations=2).to(on_device.device)
    ridge = (ours.RIDGE + 1e-5) * frames.var(0).mean().item()
    with torch.random.fork_rng([]):
        seed = int(torch.randint(2**31, ()))  # the one that ours will draw, so that both start alike
    theirs = SklearnMixture(30, max_iter=2, tol=0, reg_covar=ridge, random_state=seed)
    with warnings.catch_warnings(action="ignore"):  # two iterations do not converge
        return {
            "gmm_fit": fastest(lambda: ours.fit(on_device), 1, warm=False),
            "gmm_fit_sklearn": fastest(lambda: theirs.fit(frames.numpy()), 1, warm=False),
            "gmm_label": fastest(lambda: ours.posterior(on_device), 2),
            "gmm_label_sklearn": fastest(lambda: theirs.predict_proba(frames.numpy()), 2),
            "gmm_log_likelihood": ours.log_joint(on_device[:4000]).logsumexp(1).mean().item(),
            "gmm_log_likelihood_sklearn": float(theirs.score(frames[:4000].numpy())),
        }


def prototype_memory(folder: Path, clips: int) -> Figures:
    """The prototypes stage on 768-wide frames. The clips are links to a few files, and PCA keeps it short."""
    if not (folder / "few").exists():
        make_corpus(folder / "few", {"unlabeled": 50}, seconds=10)
    (folder / f"many-{clips}").mkdir()
    for number in range(clips):
        (folder / f"many-{clips}/{number}.wav").symlink_to(folder / f"few/unlabeled/unlabeled_{number % 50:05d}.wav")
    (folder / "many.yaml").write_text(f"data: {{unlabeled_folder: many-{clips}}}")
    settings = [
        "model.backbone.options={width: 768, layers: 0}",
        "pretrain={iterations: 1, epochs: 1, steps_per_epoch: 1, prototypes: {count: 30, sample_frames: 20000}}",
        f"runtime.cache_dir={folder / 'cache'}",
        "report=false",
    ]
    logging.getLogger("pmam_plugin").setLevel(logging.ERROR)  # it would warn that there are no labels
    pipeline.run(load_config("demo", settings), folder / "many.yaml", folder / f"run-{clips}")
    return {f"prototypes_{clips}_clips_gb": peak_gigabytes()}


def _scored_clips(clips: int, frames: int) -> tuple[dict[str, Scores], Reference]:
    """A fair detector's scores for ten classes: up to four events a clip, blurred, in noise."""
    rng, edges = np.random.default_rng(0), np.linspace(0, 10, frames + 1).round(6)
    scores, events = {}, {}
    for clip in map(str, range(clips)):
        logits, events[clip] = rng.normal(-4, 1, (frames, 10)) + rng.normal(0, 1, 10), []
        for column in rng.permutation(10)[: rng.integers(1, 5)]:
            onset, offset = np.sort(rng.choice(frames + 1, 2, replace=False))
            logits[onset:offset, column] += rng.uniform(1, 8)
            events[clip].append(Event(edges[onset], edges[offset], CLASSES[column]))
        values = 1 / (1 + np.exp(-scipy.ndimage.gaussian_filter1d(logits, frames / 200, axis=0)))
        scores[clip] = Scores(edges, values.astype(np.float32), tuple(CLASSES))
    return scores, Reference(events, dict.fromkeys(events, 10.0), clips)


def postprocessing(_: Path) -> Figures:
    """cSEBB on 1,168 clips and its tuning on 200, at PMAM's 1,000 frames a clip and the baseline's 156."""
    figures = {}
    filters = dict.fromkeys(CLASSES, Filter.checked("sebb"))
    candidates = dict.fromkeys(CLASSES, candidate_filters("sebb"))
    published = Criterion(psds1_alone=True)
    for frames, suffix in ((1000, ""), (156, "_156_frames")):
        (many, _), (few, reference) = _scored_clips(1168, frames), _scored_clips(200, frames)
        figures[f"sebb{suffix}"] = fastest(lambda many=many: postprocess(many, filters))
        figures[f"sebb_tuning{suffix}"] = fastest(
            lambda few=few, r=reference: tune_filters(candidates, few, r, published), 1
        )
        figures[f"threshold_tuning{suffix}"] = fastest(
            lambda few=few, r=reference: tune_thresholds(few, r), 1, warm=False
        )
    return figures


def scoring(_: Path) -> Figures:
    """Both PSDS scenarios on 1,168 clips of 1,000 frames."""
    scores, reference = _scored_clips(1168, 1000)
    truth = {clip: [event[:3] for event in events] for clip, events in reference.events.items()}
    inputs = {clip: found.table() for clip, found in scores.items()}, truth, reference.durations
    figures = {}
    for name, scenario in (("psds1", PSDS1), ("psds2", PSDS2)):
        values: list[float] = []
        figures[name] = fastest(lambda s=scenario, v=values: v.append(psds(scores, reference, s).value), 1, warm=False)
        figures[f"{name}_sed_scores_eval"] = fastest(
            lambda s=scenario, v=values: v.append(sed_scores_eval.intersection_based.psds(*inputs, **s._asdict())[0]),
            1,
            warm=False,
        )
        figures[f"{name}_difference"] = abs(values[0] - values[1])
    return figures


def loading(folder: Path) -> Figures:
    """Reading a batch of 18 and augmenting it for student and teacher, on one thread. The mel belongs to the step."""
    bench = Bench(folder, "pmam", 18, 1, ["runtime.gpus=0", "finetune.augment.mixup=1"])
    torch.set_num_threads(1)
    augment = Augmenter(bench.config.finetune.augment, bench.trunk.grid, bench.trunk.front_end.per_db)
    mel = bench.trunk.mel(bench.clips[range(18)].audio)

    def load() -> None:
        moved = augment.shift_and_mix(bench.clips[range(18)]._replace(mel=mel))
        for _ in ("student", "teacher"):
            augment.warp_and_filter(moved)

    return {"loading_clips_per_second": 18 / fastest(load, 10)}


def long_recording(folder: Path, minutes: int) -> Figures:
    """`predict` with the demo's network, which is small enough for the rest of the work to show."""
    path, minute = folder / f"{minutes}.wav", np.random.default_rng(0).uniform(-0.3, 0.3, 60 * 16_000)
    with soundfile.SoundFile(path, "w", 16_000, 1) as file:
        for _ in range(minutes):
            file.write(minute)
    reuse_freed_memory()
    scorer = Scorer(add_heads(build_trunk(load_config("demo").model), CLASSES).to(choose_device()))
    boxes = Postprocessing(dict.fromkeys(CLASSES, Filter.checked("sebb")), dict.fromkeys(CLASSES, 0.5))
    detector = Detector([scorer], {"sebb": boxes})
    seconds = fastest(lambda: prediction.predict(detector, [path], folder / f"found-{minutes}"), 1, warm=False)
    return {f"predict_{minutes}_minutes": seconds, f"predict_{minutes}_minutes_gb": peak_gigabytes()}


def help_command(_: Path) -> Figures:
    command = [Path(sys.executable).with_name("pmam"), "--help"]
    return {"help": fastest(lambda: subprocess.run(command, check=True, capture_output=True))}
