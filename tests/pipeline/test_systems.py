"""The CRNNs, two-stage training, MAT-SED, ensembles and embedding files."""

import itertools
import math

import h5py
import numpy as np
import pytest
import soundfile
import torch
from conftest import edited_data, noise, quick_config, quick_crnn, random_batch, results_of, tiny_model
from safetensors.torch import load_file

from pmam_plugin import Detector, pipeline, recipe
from pmam_plugin.config import load_config
from pmam_plugin.config.decoding_settings import DecodeSettings
from pmam_plugin.corpus.tables import read_table
from pmam_plugin.data.clip_arrays import read_rows
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.scores import Scores, average, read_scores
from pmam_plugin.models.backbones.tiny import Tiny
from pmam_plugin.models.building import add_heads, build_trunk
from pmam_plugin.models.crnn import DropStretch
from pmam_plugin.models.ffd import DynamicFilter
from pmam_plugin.models.gru import BidirectionalGru
from pmam_plugin.models.network import Detection
from pmam_plugin.models.storage import load_model, load_trunk, save_model
from pmam_plugin.pipeline.two_stage import best_thresholds
from pmam_plugin.prediction import Scorer
from pmam_plugin.prediction.scorer import decode
from pmam_plugin.training.masked_prediction import MaskedReconstruction
from pmam_plugin.training.mean_teacher import MeanTeacher
from pmam_plugin.training.schedules import rate_factor


@pytest.fixture(scope="module")
def crnn_run(data_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("crnn")
    pipeline.run(quick_crnn("baseline", "model.feature_norm=position"), data_file, out)
    return out


def test_the_dynamic_filter_equals_a_naive_loop_and_so_do_its_gradients():
    layer, maps = DynamicFilter(channels=3, frames=5), torch.randn(2, 3, 5, 4, requires_grad=True)
    padded, expected = torch.nn.functional.pad(maps, (1, 1, 1, 1)), torch.zeros(2, 3, 5, 4)
    for clip in range(2):
        attention = (layer.tap_attention(maps[clip].mean(1)) / 31).softmax(0)
        by_channel = layer.excitation(maps[clip].mean((1, 2))).view(3, 9)
        for channel, frame, band in itertools.product(range(3), range(5), range(4)):
            by_band = layer.across_time(maps[clip, :, :, band].T.flatten()) * attention[:, band]
            first, second = ((k - k.mean()) / k.std(correction=0) for k in (by_band, by_channel[channel]))
            patch = padded[clip, channel, frame : frame + 3, band : band + 3].flatten()
            expected[clip, channel, frame, band] = (first * second * layer.scale[channel]) @ patch
    actual = layer(maps)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    inputs = [maps, *layer.parameters()]
    gradients = (torch.autograd.grad(output.sin().sum(), inputs) for output in (actual, expected))
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("preset", ["baseline", "crnn", "ffd_crnn", "bigru", "pmam with ffd"])
def test_every_network_learns_in_all_its_parts_and_reloads(preset, tmp_path):
    config = quick_config("model.cnn.name=ffd") if preset == "pmam with ffd" else quick_crnn(preset)
    model = add_heads(build_trunk(config.model, 2), ["a", "b", "c"])
    batch = random_batch(model.trunk.grid)
    phase = MeanTeacher(model, config.finetune, "full", None, BatchPlan([(range(6), 6)], 0))
    next(phase.losses(phase.inputs(batch), [slice(None)]))["loss"].backward()
    untouched = {name for name, weight in model.named_parameters() if weight.grad is None or not weight.grad.any()}
    assert all(".embedder." in name or name.endswith(("cnn_weight", ".0.bias")) for name in untouched)
    save_model(model, tmp_path)
    first, second = (Scorer(one).score_clips(batch.audio, batch.valid) for one in (model, load_model(tmp_path)))
    assert torch.equal(first, second)


def test_the_baseline_has_the_stock_networks_size_and_schedule():
    config = load_config("baseline")
    model = add_heads(build_trunk(config.model), list("abcdefghijklmnopqrstuvwxyz!"))
    assert sum(parameter.numel() for parameter in model.parameters()) == 1_785_094
    assert (model.trunk.mel_frames, model.trunk.steps) == (626, 156)
    factors = [rate_factor(epoch, config.finetune.full) for epoch in (0, 25, 50, 100, 200, 300)]
    assert factors == pytest.approx([math.exp(-5), math.exp(-1.25), 1, 1, math.sqrt(0.5), 0])
    with pytest.raises(InputError, match="a CRNN is not pretrained"):
        load_config("baseline", ["pretrain.iterations=1"])


def test_our_gru_and_its_gradients_equal_torchs():
    gru, frames = BidirectionalGru(5, 4, layers=3), torch.randn(2, 9, 5, requires_grad=True)
    outputs, inputs = (gru(frames), gru.rnn(frames)[0]), [frames, *gru.parameters()]
    torch.testing.assert_close(*([output, *torch.autograd.grad(output.exp().sum(), inputs)] for output in outputs))


def test_one_short_stretch_of_each_clip_is_dropped():
    dropped = DropStretch(16)(torch.ones(300, 156, 2))[..., 0] == 0
    assert set(dropped.sum(1).tolist()) == set(range(16))
    assert (dropped.int().diff().abs().sum(1) <= 2).all()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"clip_score": "ignore"}, [0.2, 0.8]),
        ({"clip_score": "multiply"}, [0.07, 0.28]),
        ({"clip_score": "minimum"}, [0.2, 0.35]),
        ({"clip_score": "only"}, [0.35, 0.35]),
        ({"clip_score": "ignore", "clip_threshold": 0.3}, [0.2, 0.8]),
        ({"clip_score": "ignore", "clip_threshold": 0.4}, [0, 0]),
    ],
)
def test_what_the_clip_score_does_to_the_frames(settings, expected):
    detection = Detection(torch.tensor([[[0.2], [0.8]]]).logit(), torch.tensor([[[3.0], [1]]]))
    scores = decode(detection, torch.ones(1, 2, dtype=torch.bool), DecodeSettings(temperature=1, **settings))
    assert scores.flatten().tolist() == pytest.approx(expected)


def test_a_crnn_run_scores_as_its_saved_model_does(crnn_run, data_file):
    raw = Detector.load(crnn_run, "cpu", "fp32").scores(data_file.parent / "test" / "test_00003.wav")
    np.testing.assert_allclose(raw.values, read_scores(crnn_run / "scores/raw/test_00003.tsv").values, atol=1e-3)
    assert raw.end == 2


@pytest.mark.parametrize(
    "config", [quick_crnn("ffd_crnn"), quick_config("finetune.two_stage=true", "pretrain.iterations=0")]
)
def test_two_stages_see_no_times_and_then_the_taggers_labels(config, data_file, tmp_path, monkeypatch):
    inputs, seen = MeanTeacher.inputs, []
    monkeypatch.setattr(MeanTeacher, "inputs", lambda phase, batch: (seen.append(batch), inputs(phase, batch))[1])
    results = pipeline.run(config, data_file, tmp_path)
    first, second = seen[: len(seen) // 2], seen[len(seen) // 2 :]
    assert all((batch.has_strong.sum(), batch.has_weak.sum()) == (0, 5) for batch in first)
    assert all((batch.has_strong.sum(), batch.has_weak.sum()) == (3, 7) for batch in second)

    (table,) = tmp_path.glob("stages/pseudo-weak-*/model_labelled.tsv")
    tags = {
        row.cells["filename"]: row.cells["event_label"].split(",")
        for row in read_table(table, ["filename", "event_label"])
    }
    sounds = {name: soundfile.read(data_file.parent / "unlabeled" / name)[0] for name in tags}
    for batch in second:
        for audio, weak in zip(batch.audio[-2:], batch.weak[-2:], strict=True):
            (name,) = (name for name, sound in sounds.items() if np.allclose(sound, audio[:32_000], atol=1e-3))
            assert weak.tolist() == [label in tags[name] for label in results["classes"]]


@pytest.mark.parametrize("target", ["prototypes", "frames"])
def test_embedding_once_spares_the_backbone_and_scores_as_the_saved_model_does(
    target, data_file, tmp_path, monkeypatch
):
    forward, heard = Tiny.forward, []
    monkeypatch.setattr(Tiny, "forward", lambda backbone, mel: (heard.append(len(mel)), forward(backbone, mel))[1])
    config = quick_config("model={embed_once: true, feature_norm: position}", f"pretrain.target={target}")
    pipeline.run(config, data_file, tmp_path, pretrain_only=True)
    assert sum(heard) == 28 + 9  # the training and validation clips
    pipeline.run(config, data_file, tmp_path)
    before, after = (
        load_trunk(path).backbone.state_dict()
        for path in (*tmp_path.glob("stages/initial-*/trunk"), tmp_path / "model")
    )
    torch.testing.assert_close(before, after, atol=0, rtol=0)

    trunk, clip = load_trunk(tmp_path / "model"), data_file.parent / "strong/strong_00002.wav"
    stored = read_rows(next(tmp_path.glob("stages/embeddings-*")), "embeddings", range(28))
    torch.testing.assert_close(
        stored[2], trunk.embed(torch.from_numpy(soundfile.read(clip)[0])[None])[0], atol=0.02, rtol=0
    )
    assert trunk.align(stored).mean(0).abs().max() < 1e-3


def test_the_taggers_thresholds_give_the_best_f1():
    scores, labels = (
        np.array([[0.1, 0.9], [0.2, 0.9], [0.3, 0.9], [0.4, 0.9]]),
        np.array([[0, 0], [1, 0], [0, 0], [1, 0]]),
    )
    assert best_thresholds(scores, labels > 0).tolist() == [0.2, 0.5]


def test_mat_sed_regresses_the_frozen_backbones_masked_frames(monkeypatch):
    trunk = tiny_model("model.cnn=null").trunk
    settings = quick_config("pretrain={target: frames, augment: {shift: 0, mixup: 0, filter_db: 0, warp: 0}}").pretrain
    phase, batch = MaskedReconstruction(trunk, settings, None, BatchPlan([(range(6), 6)], 0)), random_batch(trunk.grid)
    monkeypatch.setattr(phase.mask, "draw", lambda valid: valid & (torch.arange(50) < 20))
    torch.nn.init.zeros_(phase.predictor[0].weight)
    targets = torch.nn.functional.layer_norm(trunk.backbone(trunk.mel(batch.audio)), [64])[:, :20]
    loss = next(phase.losses(phase.inputs(batch), [slice(None)]))["loss"]
    torch.testing.assert_close(loss, (targets - phase.predictor[0].bias).square().mean())
    assert not any(
        parameter.requires_grad for parameter in (*trunk.backbone.parameters(), *trunk.encoder.norm.parameters())
    )


def test_mat_sed_runs_with_no_prototypes(data_file, tmp_path):
    results = pipeline.run(
        quick_config("pretrain={target: frames, iterations: 1}"), data_file, tmp_path, pretrain_only=True
    )
    assert list(results["timings"]) == ["initial", "pretrain-1"]


def test_the_frozen_block_cache_trains_as_without_it(whisper_folder, data_file, tmp_path):
    settings = [
        f"model.backbone={{name: whisper, weights: {whisper_folder}}}",
        "pretrain={iterations: 1, lora: {blocks: 1}, augment: {shift: 0, mixup: 0, filter_db: 0, warp: 0}}",
    ]
    trunks = []
    for cached in ("false", "true"):
        pipeline.run(
            quick_config(*settings, f"pretrain.cache_frozen={cached}"), data_file, tmp_path, pretrain_only=True
        )
        trunks.append(load_file(tmp_path / "trunk/model.safetensors")["context.blocks.0.mlp.1.weight"])
    assert 0 < (trunks[0] - trunks[1]).abs().mean() < 2e-5
    assert not list(tmp_path.rglob("tokens*"))


def test_scores_are_averaged_over_time_whatever_their_frames_and_columns():
    fine = Scores(np.array([0, 1, 2, 3.0]), np.array([[0.0, 1], [0, 1], [0, 1]]), ("a", "b"))
    coarse = Scores(np.array([0, 1.5, 3]), np.array([[0, 0.2], [1, 0.6]]), ("b", "a"))
    np.testing.assert_allclose(average([fine, coarse]).values, [[0.1, 0.5], [0.2, 0.75], [0.3, 1]])


def test_an_ensemble_is_a_model_like_any_other(finished_run, crnn_run, data_file, tmp_path, pmam):
    settings = ["--set", "runtime.precision=fp32", "--set", "postprocess.sebb.tune=false"]
    assert "11 of 11" in pmam(
        "ensemble", crnn_run, finished_run, "--data", data_file, "--out", tmp_path / "both", *settings
    )
    written = [read_scores(run / "scores/raw/test_00003.tsv") for run in (tmp_path / "both", finished_run, crnn_run)]
    np.testing.assert_allclose(written[0].values, average(written[1:]).values, atol=1e-6)
    assert results_of(tmp_path / "both")["macs"] == results_of(finished_run)["macs"] + results_of(crnn_run)["macs"]

    both, audio = Detector.load(tmp_path / "both", "cpu", "fp32"), noise(7.3, 44_100)
    expected = average([Detector.load(run, "cpu", "fp32").scores(audio, 44_100) for run in (finished_run, crnn_run)])
    stream = both.stream(44_100)
    live = Scores.joined([*(stream.push(chunk).scores for chunk in np.array_split(audio, 30)), stream.finish().scores])
    np.testing.assert_allclose(live.values, expected.values, atol=1e-4)
    pmam("predict", tmp_path / "both", data_file.parent / "test/test_00003.wav", "--out", tmp_path / "found")
    with pytest.raises(InputError, match="same classes"):
        Detector([*both.members, Scorer(tiny_model())])


def test_embedding_files_have_the_baselines_layout_and_the_recipe_trains_the_baseline_on_them(
    beats_file, data_file, tmp_path, pmam
):
    command = [
        "embed",
        "--data",
        data_file,
        "--weights",
        beats_file,
        "--out",
        tmp_path / "stored/beats",
        "runtime.precision=fp32",
    ]
    pmam(*command)
    assert "is there already" in pmam(*command, status=1)
    backbone = build_trunk(
        load_config("baseline", [f"model.backbone={{name: beats, weights: {beats_file}}}"]).model
    ).backbone.eval()
    with h5py.File(tmp_path / "stored/beats/weak_val.hdf5") as file:
        assert file["filenames"][2].decode() == "weak_00002"
        audio = torch.from_numpy(soundfile.read(data_file.parent / "weak/weak_00002.wav", dtype="float32")[0])
        np.testing.assert_allclose(file["frame_embeddings"][2], backbone.embed(audio[None])[0].T.detach(), atol=0.05)
        assert file["global_embeddings"].shape == (6, 32)

    conf = edited_data(data_file, tmp_path / "conf.yaml")
    conf.write_text(conf.read_text() + "pretrained: {model: beats, extracted_embeddings_dir: stored}\n")
    arguments = [
        "--conf_file",
        conf,
        "--log_dir",
        tmp_path / "run",
        "--fast_dev_run",
        "model.backbone.options.width=32",
    ]
    recipe.main([*map(str, arguments), "report=false"])
    assert results_of(tmp_path / "run")["config"]["model"]["architecture"] == "crnn"
    assert "reads stored embeddings" in pmam(
        "predict", tmp_path / "run", data_file.parent / "test", "--out", tmp_path / "p", status=1
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config",
    [
        quick_config("runtime={gpus: 1, precision: auto}", "report=true"),
        quick_crnn("ffd_crnn", "runtime={gpus: 1, precision: auto}"),
    ],
)
def test_a_run_on_a_gpu_gives_a_model_that_scores_alike_on_the_cpu(config, data_file, tmp_path):
    pipeline.run(config, data_file, tmp_path)
    on_gpu, on_cpu = (Detector.load(tmp_path, device, "fp32").scores(noise(3.3), 16_000) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(on_gpu.values, on_cpu.values, atol=0.01)
