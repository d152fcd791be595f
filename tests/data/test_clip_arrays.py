import torch

from pmam_plugin.data.clip_arrays import ShardedArrays


def test_sharded_pseudo_labels_return_to_their_clips(tmp_path):
    labels, store = torch.arange(5.0).view(5, 1, 1) / 255, ShardedArrays(tmp_path, "pseudo")
    for shard in range(2):
        store.write([labels[shard::2]], len(labels), shard, 2)
    assert torch.equal(store.read([3, 0, 4]), labels[[3, 0, 4]])
