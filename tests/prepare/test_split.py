import numpy as np
import pytest

from pmam_plugin.prepare.split import assign, cuts_between, related


def test_groups_join_through_shared_members():
    a, b, c, d = "abcd"
    assert related([d, c, b, a], [[a, c], [b, c]]) == [[a, b, c], [d]]


def test_a_class_with_one_recording_trains():
    for seed in range(10):
        assert assign([{"x"}] * 9 + [{"x", "rare"}], 0.4, 0.4, seed)[-1] == "training"


@pytest.mark.parametrize("seed", range(5))
def test_each_classs_events_are_shared_out_however_they_lie_in_the_recordings(seed):
    cymbals = [118, 30, 20, 6, 4, 3, 0, 0, 0, 0, 0, 0, 0]
    events = [["cymbal"] * count + ["kick"] * 40 for count in cymbals]
    roles = assign(events, 0.15, 0.15, seed)
    for name in ("cymbal", "kick"):
        counts = np.array([found.count(name) for found in events])
        for role in ("validation", "test"):
            assert counts[np.equal(roles, role)].sum() / counts.sum() == pytest.approx(0.15, abs=0.04)


def test_cuts_split_no_event_and_leave_no_short_part():
    events = [(onset, onset + 2.5) for onset in range(0, 300, 3)]
    cuts = cuts_between(events, 400)
    assert len(cuts) == 21 and (cuts[0], cuts[-1]) == (0, 400) and min(np.diff(cuts)) >= 10
    assert not any(onset < cut < offset for cut in cuts for onset, offset in events)
    assert cuts_between(events[:8], 25) == cuts_between([], 400) == []
