"""What is redone after a change. No stage is trained again here: one that would be gets a copy of the first run's."""

import functools
import importlib
import shutil
import sys
from contextlib import suppress
from typing import Literal, get_args, get_origin

import pytest
from conftest import quick_config

from pmam_plugin import pipeline
from pmam_plugin.config.common import flattened
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.postprocess import POSTPROCESSORS
from pmam_plugin.models.backbones import BACKBONES
from pmam_plugin.pipeline import setup
from pmam_plugin.pipeline.auto_config import derive
from pmam_plugin.pipeline.stages import embeddings
from pmam_plugin.pipeline.store.stage import RunFolder
from pmam_plugin.prototypes.clustering import PROTOTYPE_MODELS
from pmam_plugin.training.losses import FINETUNE_LOSSES, OBJECTIVES

BASE = ["pretrain.iterations=1", "mixtures.per_clip={strong: 1}", "finetune.self_training=true"]
STAGES = [
    "initial", "prototypes-1", "pretrain-1", "labeller-head", "labeller-full", "pseudo-strong", "finetune-head",
    "finetune-full", "detector", "test",
]  # fmt: skip

# The first stage that a setting changes. The longest key that fits counts, and a setting with none fails the test.
FIRST_REDONE = {
    "seed": "initial",
    "start_from": "initial",
    "model": "initial",
    "max_clips": "prototypes-1",
    "max_unlabelled_hours": "prototypes-1",
    "runtime.precision": "prototypes-1",
    "pretrain.prototypes": "prototypes-1",
    "pretrain": "pretrain-1",
    "pretrain.iterations": "prototypes-2",
    "mixtures": "pretrain-1",
    "crops": "pretrain-1",
    "runtime.speedups": "pretrain-1",
    "runtime.compile": "pretrain-1",
    "runtime.accumulate": "labeller-head",
    "classes": "labeller-head",
    "finetune": "labeller-head",
    "finetune.two_stage": "tagger-head",
    "finetune.full": "labeller-full",
    "finetune.self_training_from": "pseudo-strong",
    "finetune.self_training": "finetune-head",
    "student_continues": "finetune-head",
    "self_training_rounds": "pseudo-strong-2",
    "decode": "labeller-head",  # validation chooses the epoch with it
    "selection.score": "labeller-head",
    "postprocess.median": "labeller-head",
    "postprocess.median.tune": "detector",
    "postprocess.sebb": "detector",
    "decode.overlap": "detector",
    "selection": "detector",
    "partner": "partner-initial",
    "report": "report",
    "embeddings": None,  # this network reads none
    **dict.fromkeys(f"runtime.{key}" for key in ("cuda_graph", "workers", "inference_batch", "energy_country")),
    "runtime.cache_dir": None,
}
# These also add or remove stages, so only the first that is redone is compared.
CHANGE_THE_CHAIN = {"start_from", "model.architecture", "model.feature_norm", "pretrain.target"}
NEED_OTHER_MACHINES = {"runtime.gpus", "runtime.nodes", "runtime.cpu_processes"}

# Other values, where the type suggests none. Further overrides may follow a semicolon.
OTHER_VALUES = {
    "classes": "[Siren, Hiss, Engine, Chirp, Beep]",
    "max_unlabelled_hours": "0.002",
    "embeddings": "TMP",
    "start_from": "RUN",
    "partner": "{extends: demo}",
    "crops": "true; mixtures.per_clip={}",
    "model.architecture": "crnn; pretrain.iterations=0",
    "model.backbone.name": "whisper",
    "model.backbone.weights": "other",
    "model.backbone.options": "{width: 8}",
    "model.cnn.name": "ffd",
    "model.cnn.channels": "[8, 8, 8]",
    "model.cnn.pooling": "[[2, 2], [2, 2], [1, 4]]",
    "model.context.name": "released_xl",
    "model.local_windows": "{length: 1}",
    "mixtures.per_clip.strong": "2",
    "pretrain.prototypes.name": "kmeans",
    "pretrain.objective": "info_nce",
    "pretrain.split_shares": "{weak: 1}",
    "selection.score": "psds1",
    "finetune.loss": "other",
    "finetune.self_training_from": "RUN",
    "postprocess.median.grid": "{length: [0.2]}",
    "postprocess.median.candidates": "{Beep: [{length: 0.04}]}",
    "postprocess.median.fixed": "{Beep: {length: 0.04}}",
    "postprocess.sebb.grid": "{step_filter_length: [0.2]}",
    "postprocess.sebb.candidates": "{Beep: [{step_filter_length: 0.2}]}",
    "postprocess.sebb.fixed": "{Beep: {step_filter_length: 0.2}}",
    "runtime.energy_country": "FRA",
    "runtime.cache_dir": "TMP",
}
SETTINGS = dict(flattened(quick_config(*BASE).model_dump(mode="json")))


class NewKindOfStageError(Exception):
    pass


@pytest.fixture(scope="module")
def first_run(data_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("first")
    pipeline.run(quick_config(*BASE), data_file, out)
    return out


@pytest.fixture
def redone(first_run, data_file, tmp_path, monkeypatch):
    """The stages that a run with these overrides would do, up to the first that the first run did not have."""
    out = tmp_path / "run"
    shutil.copytree(first_run / "stages", out / "stages")
    names = []

    def copy_instead(_, name, folder, *rest):
        names.append(name)
        if name not in STAGES:
            raise NewKindOfStageError
        shutil.copytree(next(first_run.glob(f"stages/{name}-??????????")), folder)

    monkeypatch.setattr(RunFolder, "_run", copy_instead)
    monkeypatch.setattr(RunFolder, "has_done", lambda folder, *stage: folder._folder(*stage).exists())
    trunk = setup.load_trunk(first_run / "trunk")
    for module in (setup, embeddings):
        monkeypatch.setattr(module, "load_trunk", lambda _: trunk)
    survey = derive.survey_of(setup.load_corpus(data_file))
    monkeypatch.setattr(derive, "survey_of", lambda _: survey)
    monkeypatch.setattr(setup, "_record_settings", lambda *_: [])
    monkeypatch.setattr(setup, "find_copies", lambda *_: {})
    monkeypatch.setattr(setup, "_check_trunk", lambda *_: None)  # the copy is not the trunk that the settings name
    monkeypatch.setattr(sys.modules["pmam_plugin.pipeline.run"], "publish", lambda *_: {})

    def run(*overrides):
        names.clear()
        with suppress(NewKindOfStageError):
            pipeline.run(quick_config(*BASE, *overrides), data_file, out)
        return list(names)

    return run


def other_values(key):
    value = SETTINGS[key]
    *groups, name = key.split(".")
    group = functools.reduce(
        lambda at, part: at[part] if isinstance(at, dict) else getattr(at, part), groups, quick_config(*BASE)
    )
    if key in OTHER_VALUES:
        return [OTHER_VALUES[key]]
    if get_origin(kind := type(group).model_fields[name].annotation) is Literal:
        return [choice for choice in get_args(kind) if choice != value][::-1]
    if isinstance(value, bool) or (value is None and bool in get_args(kind)):
        return [not value]
    if isinstance(value, list):
        return [[number + 1 for number in value]]
    return [2 * value, value / 2, value * 0.9] if value else [0.1, 2]


def changed(key):
    for value in other_values(key):
        overrides = f"{key}={value}".split("; ")
        try:
            quick_config(*BASE, *overrides)
        except InputError:
            continue
        return overrides
    raise AssertionError(f"{key} needs an entry in OTHER_VALUES")


def test_each_setting_redoes_the_stages_that_depend_on_it_and_no_others(redone, first_run, tmp_path, monkeypatch):
    monkeypatch.setitem(FINETUNE_LOSSES, "other", FINETUNE_LOSSES["bce"])
    assert redone() == []
    wrong = {}
    for key in sorted(SETTINGS.keys() - NEED_OTHER_MACHINES):
        first = FIRST_REDONE[max((known for known in FIRST_REDONE if f"{key}.".startswith(f"{known}.")), key=len)]
        expected = STAGES[STAGES.index(first) :] if first in STAGES else [first] if first else []
        overrides = [line.replace("RUN", str(first_run)).replace("TMP", str(tmp_path)) for line in changed(key)]
        found = redone(*overrides)
        if key in CHANGE_THE_CHAIN:
            found, expected = found[:1], expected[:1]
        if found != expected:
            wrong[key] = found
    assert wrong == {}


PLUGIN = """
from pmam_plugin.evaluation.postprocess import Postprocessor
from pmam_plugin.models.backbones.tiny import Tiny
from pmam_plugin.prototypes.clustering import KMeans
from my_helper import scale

class Backbone(Tiny): ...
class Clusters(KMeans): ...
def objective(cosines, pseudo, temperature): return scale(cosines)
def smooth(track): return track
FILTER = Postprocessor(smooth, [{}])
"""


@pytest.mark.parametrize("edited", ["my_parts.py", "my_helper.py"])
@pytest.mark.parametrize(
    ("registry", "part", "override", "first"),
    [
        (BACKBONES, "Backbone", "model.backbone.name=mine", "initial"),
        (PROTOTYPE_MODELS, "Clusters", "pretrain.prototypes.name=mine", "prototypes-1"),
        (OBJECTIVES, "objective", "pretrain.objective=mine", "pretrain-1"),
        (FINETUNE_LOSSES, "objective", "finetune.loss=mine", "labeller-head"),
        (POSTPROCESSORS, "FILTER", "postprocess.mine={tune: false}", "detector"),
    ],
)
def test_editing_a_plugin_redoes_the_stages_that_use_it(
    redone, tmp_path, monkeypatch, edited, registry, part, override, first
):
    (tmp_path / "my_parts.py").write_text(PLUGIN)
    (tmp_path / "my_helper.py").write_text("def scale(values): return values\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("my_parts", "my_helper"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(registry, "mine", getattr(importlib.import_module("my_parts"), part))
    redone(override)
    assert redone(override) == []
    with (tmp_path / edited).open("a") as file:
        file.write("GAIN = 2\n")
    assert redone(override) == STAGES[STAGES.index(first) :]
