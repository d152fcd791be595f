import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import yaml

from pmam_plugin import Detector, cli, pipeline
from pmam_plugin.audio.cache import cached_audio
from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.config import load_config
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clips import Clips
from pmam_plugin.demo import make_corpus
from pmam_plugin.models.building import add_heads, build_trunk

ROOT = Path(__file__).parent.parent
GRID = FrameGrid(16_000, 640, 50)
BEATS_CONFIG = {
    "input_patch_size": 16, "embed_dim": 24, "encoder_embed_dim": 32, "encoder_ffn_embed_dim": 48, "encoder_layers": 2,
    "encoder_attention_heads": 2, "deep_norm": True, "relative_position_embedding": True, "gru_rel_pos": True,
    "max_distance": 800,
}  # fmt: skip
QUICK = [
    "pretrain={epochs: 2, steps_per_epoch: 2, batch_size: 4, prototypes: {count: 4, sample_frames: 500, pca: 8}}",
    "finetune={head: {epochs: 1, steps_per_epoch: 2}, full: {epochs: 3, steps_per_epoch: 2}, validate_every: 1}",
    "finetune.batch={strong: 2, synth: 1, weak: 2, unlabeled: 2, maestro: 2}",
    "postprocess.sebb={tune: false, candidates: {}}",
    "report=false",
    "runtime={gpus: 0, precision: fp32}",
]


def quick_config(*overrides):
    return load_config("demo", [*QUICK, *overrides])


def quick_crnn(preset, *overrides):
    """A preset's own network and losses, narrow and on the tiny backbone."""
    cnn = "model.cnn={channels: [4, 4, 8], pooling: [[2, 4], [2, 4], [1, 8]]}"
    shape = ["model={backbone: {name: tiny}, recurrent_width: 8}", *([cnn] if preset != "bigru" else [])]
    return load_config(
        preset, [*QUICK, *shape, "finetune={head: {epochs: 0}, full: {epochs: 2, warmup_epochs: 0}}", *overrides]
    )


def results_of(run):
    return json.loads((run / "results.json").read_text())


def noise(seconds, rate=16_000):
    return np.random.default_rng(0).uniform(-0.3, 0.3, round(seconds * rate)).astype(np.float32)


def tiny_model(*overrides, seconds=2):
    return add_heads(build_trunk(quick_config(*overrides).model, seconds), ["a", "b", "c"])


def clips_of(data_file):
    corpus = load_corpus(data_file)
    paths = [r.path for split in corpus.splits.values() for r in split.recordings]
    return Clips(corpus, {path: cached_audio(path, 16_000, data_file.parent / "cache") for path in paths}, GRID)


def relisted(clips, split, **changes):
    """The same clips, with those fields changed in every recording of a split."""
    old = clips.corpus.splits[split]
    new = replace(old, recordings=tuple(replace(recording, **changes) for recording in old.recordings))
    return replace(clips, corpus=replace(clips.corpus, splits=clips.corpus.splits | {split: new}))


def random_batch(grid, clips=6, classes=3, prototypes=4):
    kind = torch.arange(clips) % 3  # strong, weak, unlabelled
    strong = (torch.rand(clips, grid.frames, classes) > 0.7).float()
    return Batch(
        audio=torch.randn(clips, grid.samples),
        valid=torch.ones(clips, grid.frames, dtype=torch.bool),
        strong=strong,
        weak=(torch.rand(clips, classes) > 0.5).float(),
        class_mask=torch.ones(clips, classes, dtype=torch.bool),
        has_strong=kind == 0,
        has_weak=kind < 2,
        pseudo=torch.randn(clips, grid.frames, prototypes).softmax(-1),
    )


def write_tone(path, seconds=2.0, rate=16_000, pitch=1000, channels=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    tone = 0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)
    soundfile.write(path, np.tile(tone[:, None], channels), rate)
    return path


def edited_data(data_file, target, *, without=(), **changes):
    """A copy of a data file elsewhere, less the splits in `without`."""
    block = yaml.safe_load(data_file.read_text())["data"]
    block = {
        key: str(data_file.parent / value) if isinstance(value, str) else value
        for key, value in block.items()
        if key.rpartition("_")[0] not in without
    }
    target.write_text(yaml.safe_dump({"data": block | {key: str(value) for key, value in changes.items()}}))
    return target


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"../shared/{name} is not beside this checkout")
    return path


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PMAM_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)  # for the scripts that tests start
        yield


@pytest.fixture(scope="session")
def data_file(tmp_path_factory):
    clips = {"strong": 8, "synth": 6, "weak": 6, "unlabeled": 8, "synth_val": 9, "test": 11}
    return make_corpus(tmp_path_factory.mktemp("data") / "corpus", clips, seconds=2)


@pytest.fixture(scope="session")
def finished_run(data_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    pipeline.run(quick_config(), data_file, out)
    return out


@pytest.fixture(scope="session")
def passt_file(tmp_path_factory):
    """hear21passt's own network with random weights, saved as its published checkpoint is."""
    from hear21passt.models.passt import get_model

    torch.manual_seed(1)
    path = tmp_path_factory.mktemp("passt") / "passt.pt"
    torch.save(get_model("passt_s_swa_p16_128_ap476", pretrained=False).state_dict(), path)
    yield path
    path.unlink()


@pytest.fixture
def pmam(monkeypatch, capsys):
    def call(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["pmam", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        captured = capsys.readouterr()
        assert stop.value.code == status, captured.err
        return captured.out + captured.err

    return call


@pytest.fixture(scope="session")
def detector(finished_run):
    return Detector.load(finished_run, "cpu", "fp32")


@pytest.fixture(scope="session")
def whisper_folder(tmp_path_factory):
    import transformers

    sizes = {"d_model": 32, "encoder_layers": 3, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 8}
    config = transformers.WhisperConfig(**sizes, encoder_attention_heads=2, decoder_attention_heads=2, init_std=0.2)
    folder = tmp_path_factory.mktemp("whisper")
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def beats_file(tmp_path_factory):
    """A narrow BEATs with random weights, in the published checkpoint's layout."""
    from speechbrain.lobes.models import beats

    path = tmp_path_factory.mktemp("beats") / "beats.pt"
    with pytest.MonkeyPatch.context() as patch:
        config = beats.BEATsConfig(BEATS_CONFIG)
        patch.setattr(beats, "BEATsConfig", lambda _: config)
        torch.save({"cfg": BEATS_CONFIG, "model": beats.BEATs().state_dict()}, path)
    return path


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # the workers inherit this, and so do not fight over the cores
        os.environ.update(dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
