import numpy as np

from pmam_plugin.labels.events import Event, TimedLabels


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


def test_a_stretch_that_was_annotated_for_one_class_is_judged_for_that_alone():
    labels = TimedLabels(unknown=[(3, 4)], annotated=[(0, 1)], annotated_for=[Event(0, 5, "Owl"), Event(4, 7, "Owl")])
    assert labels.unjudged(10) == ((1, 10),)
    assert labels.judged_for(10) == (Event(1, 3, "Owl"), Event(4, 7, "Owl"))
    assert TimedLabels(annotated_for=[Event(0, 5, "Owl")]).unjudged(10) == ((0, 10),)
