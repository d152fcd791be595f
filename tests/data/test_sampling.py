from collections import Counter

from pmam_plugin.data.sampling import BatchPlan


def test_batches_keep_their_proportions_and_depend_only_on_step_and_rank():
    pools = [(range(12), 2), (range(100, 130), 3)]
    ranks = [BatchPlan(pools, 1, rank, 2).batches(range(15)) for rank in range(2)]
    assert all(sum(position < 100 for position in batch) == 2 and len(batch) == 5 for rank in ranks for batch in rank)
    draws = Counter(position for rank in ranks for batch in rank for position in batch)
    assert {draws[position] for position in range(12)} == {5}
    assert {draws[position] for position in range(100, 130)} == {3}
    assert BatchPlan(pools, 1, 1, 2).batches(range(7, 15)) == ranks[1][7:]
