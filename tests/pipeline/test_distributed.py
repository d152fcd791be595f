import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from pmam_plugin.evaluation.score_files import read_score_folder
from pmam_plugin.prediction import Detector


@pytest.fixture(scope="module")
def out(data_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")
    command = [sys.executable, Path(__file__).with_name("distributed_run.py"), data_file, folder]
    subprocess.run(command, check=True, timeout=300, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return folder


@pytest.fixture(scope="module")
def ranks(out):
    return [torch.load(out / f"rank-{rank}.pt") for rank in range(2)]


def test_ranks_draw_different_clips_in_the_same_proportions(ranks):
    fine_tuning = [rank["batches"][-8:] for rank in ranks]
    for batch in fine_tuning[0] + fine_tuning[1]:
        assert Counter(split for split, _ in batch) == {"strong": 2, "synth": 1, "weak": 2, "unlabeled": 2}
    assert not set(fine_tuning[0][0]) & set(fine_tuning[1][0])
    first_epoch = Counter(
        position for rank in fine_tuning for batch in rank[:2] for split, position in batch if split == "strong"
    )
    assert list(first_epoch.values()) == [1] * 8


def test_teachers_stay_identical(ranks):
    assert len(ranks[0]["teachers"]) == 8
    assert all(map(torch.equal, ranks[0]["teachers"], ranks[1]["teachers"]))
    assert not torch.equal(*ranks[0]["teachers"][-2:])


def test_each_test_clip_is_scored_once_under_its_own_name(ranks, out, data_file):
    assert [rank["windows"] for rank in ranks] == [6, 5]
    assert json.loads((out / "run/results.json").read_text())["test"]["sebb"]["coverage"]["scored"] == 11
    detector = Detector.load(out / "run", "cpu", "fp32")
    for clip, scores in read_score_folder(out / "run/scores/raw").items():
        np.testing.assert_allclose(
            scores.values, detector.scores(data_file.parent / f"test/{clip}.wav").values, atol=1e-4
        )


def test_the_second_rank_writes_only_its_own_pseudo_labels(ranks, out):
    written = [[Path(path).name for path in rank["written"] if path.startswith(str(out))] for rank in ranks]
    assert written[1] == ["pseudo-1.npy"]
    assert written[0].count("results.json") == 1
