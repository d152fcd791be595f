from pathlib import Path

from pmam_plugin.prepare.split import assign, related


def test_groups_join_through_shared_members():
    a, b, c, d = map(Path, "abcd")
    assert related([d, c, b, a], [[a, c], [b, c]]) == [[a, b, c], [d]]


def test_a_class_with_one_recording_trains():
    for seed in range(10):
        assert assign([{"x"}] * 9 + [{"x", "rare"}], 0.4, 0.4, seed)[-1] == "training"
