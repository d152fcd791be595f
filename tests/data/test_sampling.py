import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from conftest import random_batch

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.data import sampling
from pmam_plugin.data.sampling import BatchPlan


def test_batches_keep_their_proportions_and_depend_only_on_step_and_rank():
    pools = [(range(12), 2), (range(100, 130), 3)]
    ranks = [BatchPlan(pools, 1, rank, 2).batches(range(15)) for rank in range(2)]
    assert all(sum(position < 100 for position in batch) == 2 and len(batch) == 5 for rank in ranks for batch in rank)
    draws = Counter(position for rank in ranks for batch in rank for position in batch)
    assert {draws[position] for position in range(12)} == {5}
    assert {draws[position] for position in range(100, 130)} == {3}
    assert BatchPlan(pools, 1, 1, 2).batches(range(7, 15)) == ranks[1][7:]


@pytest.mark.parametrize(("megabytes", "workers"), [(64, 0), (200, 3), (8000, 12)])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_only_as_many_workers_load_as_the_shared_memory_has_room_for(monkeypatch, tmp_path, caplog, megabytes, workers):
    class Clips:
        def __getitem__(self, positions):
            return random_batch(FrameGrid(32_000, 3200, 100), len(positions))  # 18 of them are 23 MB

    monkeypatch.setattr(sampling, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=megabytes << 20, free=megabytes << 20))
    for _ in range(2):
        assert sampling.loader(Clips(), [range(18)], 12, torch.device("cpu")).num_workers == workers
    assert ["--shm-size" in message for message in caplog.messages] == ([True] if workers < 12 else [])
