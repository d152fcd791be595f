import numpy as np

from pmam_plugin.labels.events import TimedLabels


def test_what_is_unjudged_agrees_with_marking_every_second():
    rng = np.random.default_rng(0)

    def stretches():
        return [(onset, onset + rng.integers(1, 9)) for onset in rng.integers(20, size=rng.integers(4))]

    def covered(found):
        return {second for onset, offset in found for second in range(int(onset), int(offset))}

    for _ in range(300):
        labels = TimedLabels(unknown=stretches(), annotated=stretches())
        judged = (covered(labels.annotated) or set(range(20))) - covered(labels.unknown)
        unjudged = labels.unjudged(20)
        assert covered(unjudged) == set(range(20)) - judged
        assert (np.diff(np.ravel(unjudged)) > 0).all()
