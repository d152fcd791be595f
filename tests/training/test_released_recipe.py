"""The parts of the PMAM authors' recipe that are not single numbers, on small networks."""

import copy

import pytest
import torch
from conftest import QUICK, quick_config, random_batch, tiny_model

from pmam_plugin import Detector, pipeline
from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.config import load_config
from pmam_plugin.config.model import LocalWindowSettings
from pmam_plugin.config.settings import AugmentSettings
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.models import local_windows
from pmam_plugin.models.backbones.passt import Passt
from pmam_plugin.models.front_ends import PasstMel
from pmam_plugin.training.augment import Augmenter, permute_within
from pmam_plugin.training.cluster.processes import Cluster
from pmam_plugin.training.keep_best import KeepBest
from pmam_plugin.training.loop import fit
from pmam_plugin.training.masked_prediction import MaskedPrediction, pretraining_pools
from pmam_plugin.training.mean_teacher import MeanTeacher

PLAN = BatchPlan([(range(6), 6)], seed=0)
DESED = {"strong": range(3470), "synth": range(10_000, 20_000), "weak": range(5000, 6578)}
DESED["unlabeled"] = range(20_000, 34_412)


class Rows:
    def __init__(self, grid):
        self.batch = random_batch(grid, 9)

    def __getitem__(self, positions):
        return self.batch.rows(list(positions))


def steps_per_epoch(positions, settings):
    plan = BatchPlan(pretraining_pools(positions, settings).pools, 0)
    return MaskedPrediction(tiny_model().trunk, torch.ones(4, 8), settings, None, plan).steps_per_epoch


@pytest.mark.parametrize(("preset", "sizes", "steps"), [("pmam_released", [6, 6, 12], 263), ("pmam", [4, 5, 9], 315)])
def test_pretraining_on_desed_draws_real_clips_and_holds_some_out(preset, sizes, steps):
    settings = load_config(preset).pretrain
    pools, held_out = pretraining_pools(DESED, settings)
    assert [size for _, size in pools] == sizes
    assert steps_per_epoch(DESED, settings) == steps
    assert len(held_out) == 256
    assert sorted([*held_out, *(at for pool, _ in pools for at in pool)]) == sorted(
        [*DESED["strong"], *DESED["weak"], *DESED["unlabeled"]]
    )


def test_pretraining_copes_with_few_labels_and_with_synthetic_clips_alone():
    settings = load_config("pmam").pretrain
    assert steps_per_epoch({"strong": range(12), "unlabeled": range(12, 12_268)}, settings) == 200
    assert pretraining_pools({"synth": range(10)}, settings) == ([(list(range(10)), 18)], [])


def test_the_whole_recipe_runs_on_a_small_network(data_file, tmp_path):
    model = "model={backbone: {name: tiny, options: {width: 24}}, width: 24, frame_length: 0.04}"
    cnn = "model.cnn={channels: [4, 4], pooling: [[2, 4], [2, 4]]}"
    short = ["pretrain.prototypes.pca=null", "finetune.full.epochs=1", "model.local_windows.length=1"]
    pipeline.run(load_config("pmam_released", [*QUICK, model, cnn, *short]), data_file, tmp_path)
    assert Detector.load(tmp_path).scores(data_file.parent / "test/test_00000.wav").values.std() > 0


def test_the_epoch_with_the_lowest_held_out_loss_is_kept_across_a_restart(tmp_path):
    config = quick_config("pretrain={epochs: 3, steps_per_epoch: 2}")
    losses, biases = [0.5, 0.2, None, 0.4], []

    class Scripted(MaskedPrediction):
        def held_out_loss(self):
            real = super().held_out_loss()
            assert real == super().held_out_loss() > 0
            assert self.trunk.context.training
            biases.append(self.trunk.context.norm.bias.detach().clone())
            if losses[len(biases) - 1] is None:
                raise InterruptedError
            return losses[len(biases) - 1]

    def train():
        trunk = tiny_model().trunk
        phase = Scripted(trunk, torch.randn(4, 8), config.pretrain, Rows(trunk.grid), PLAN, held_out=[6, 7, 8])
        fit(phase, Cluster(config.runtime), folder=tmp_path)
        return trunk

    with pytest.raises(InterruptedError):
        train()
    assert torch.equal(train().context.norm.bias, biases[1])
    assert not torch.equal(biases[1], biases[3])


def test_mixup_permutes_each_group_with_its_own_ratio_and_spares_unlabelled_clips():
    groups = torch.tensor([0, 1, 2] * 4)
    permutations = [permute_within(groups) for _ in range(20)]
    assert all(sorted(p.tolist()) == list(range(12)) and torch.equal(groups[p], groups) for p in permutations)
    assert {p[0].item() for p in permutations} == {0, 3, 6, 9}

    grid = FrameGrid(16_000, 640, 50)
    settings = AugmentSettings(shift=0, mixup=1, mixup_beta=(9, 9), mixup_pairing="groups", mixup_unlabelled=False)
    batch = random_batch(grid, 30)._replace(weak=torch.eye(30))
    own_shares = Augmenter(settings, grid, 1).shift_and_mix(batch).weak.diagonal()
    strong, weak, unlabelled = (set(own_shares[kind::3].tolist()) - {1} for kind in range(3))
    assert (len(strong), len(weak), len(unlabelled)) == (1, 1, 0)
    assert strong != weak


def test_the_mels_edges_are_drawn_from_passts_ranges(monkeypatch):
    front_end = PasstMel()
    monkeypatch.setattr(front_end, "with_edges", lambda _, band: band)
    lowest, highest = zip(*(front_end.with_random_edges(None) for _ in range(300)), strict=True)
    assert set(lowest) == set(range(10))
    assert 14_001 <= min(highest) < 14_100 < 15_900 < max(highest) <= 16_000


def test_the_head_phase_in_training_mode_moves_the_pooling_and_each_models_own_statistics(tmp_path):
    model = tiny_model("model.local_windows={length: 1}", "model.cnn.momentum=1")
    config = quick_config("finetune={training_mode: true, classifiers_include_pooling: true}")
    before, clips = copy.deepcopy(model.state_dict()), Rows(model.trunk.grid)
    phase = MeanTeacher(model, config.finetune, "head", clips, PLAN)
    heard = []
    for network in (model, phase.teacher):
        network.trunk.backbone.register_forward_pre_hook(lambda _, inputs: heard.append(inputs[0].shape[1]))
    norm, statistics = phase.teacher.trunk.encoder.cnn.layers[0][1], []
    norm.register_forward_hook(lambda *_: statistics.append(norm.running_mean.clone()))

    def validate(network):
        return float(copy.deepcopy(network).eval().detect_batch(clips[[0]]).logits.detach().mean())

    fit(phase, Cluster(config.runtime), callbacks=[KeepBest(tmp_path / "best", 1, validate)])
    moved = {name for name, value in model.state_dict().items() if not torch.equal(value, before[name])}
    parts = ("heads.", "tag_pooling.", "encoder.norm.", "running_", "num_batches")
    assert moved == {name for name in before if any(part in name for part in parts)}
    assert torch.equal(norm.running_mean, statistics[-1])
    assert not torch.equal(statistics[0], statistics[-1])
    assert set(heard) == {200}  # no local windows


def test_the_released_windows_start_and_end_as_specified():
    grid, settings = FrameGrid(32_000, 320, 1000), LocalWindowSettings(layout="released")
    assert local_windows.window_spans(grid, settings, 0.31) == [range(s, min(s + 512, 1000)) for s in range(0, 519, 31)]
    assert local_windows.window_spans(grid, settings, 0.49)[-1] == range(490, 1000)


@pytest.mark.parametrize("layout", ["flush", "released"])
def test_batched_windows_equal_one_at_a_time(layout, monkeypatch):
    encoder = tiny_model(f"model.local_windows={{length: 1, layout: {layout}}}").trunk.encoder.eval()
    mel, batches = torch.randn(2, 200, 40), []
    encoder.backbone.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    batched = encoder.local_frames(mel, 0.16)
    assert max(batches) == local_windows.CPU_ROWS
    monkeypatch.setattr(local_windows, "CPU_ROWS", 1)
    torch.testing.assert_close(batched, encoder.local_frames(mel, 0.16))


@torch.no_grad()
def test_in_training_each_of_passts_windows_takes_consecutive_times_from_its_own_offset(monkeypatch):
    passt = Passt()
    monkeypatch.setattr(passt, "run_blocks", lambda tokens, *_: tokens)
    passt.net.patch_embed["proj"].bias.zero_()
    passt.net.time_new_pos_embed += torch.arange(99)
    times = passt.window_features(torch.zeros(12, 2, 972, 128))[:, :, 0, 0].view(12, 2, 96)
    assert (times.diff() == 1).all()
    assert torch.equal(times[:, 0], times[:, 1])
    assert set(times[:, 0, 0].tolist()) == {0, 1, 2, 3}
    assert not passt.eval().window_features(torch.zeros(2, 1, 512, 128))[:, 0].any()
