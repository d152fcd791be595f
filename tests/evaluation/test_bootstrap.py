from dataclasses import replace

import numpy as np
import pytest
from made_up_systems import random_system

from pmam_plugin.evaluation.metrics.bootstrap import draw_resamples, resampled_metrics
from pmam_plugin.evaluation.metrics.summary import event_map, psds
from pmam_plugin.evaluation.reference import Reference


@pytest.mark.parametrize("seed", range(3))
def test_the_bootstrap_agrees_with_scoring_each_resample_afresh(seed):
    scores, reference = random_system(seed, clips=60, noise=0.15, seconds=60.0)
    reference = replace(reference, unjudged={clip: [(1.0, 1.5), (20.0, 50.0)] for clip in list(scores)[::3]})
    draws = draw_resamples(60, 4)
    expected = []
    for times in draws:
        copies = {f"{clip}-{n}": clip for clip, count in zip(scores, times, strict=True) for n in range(count)}
        drawn, events, durations, unjudged = (
            {copy: by_clip[clip] for copy, clip in copies.items() if clip in by_clip}
            for by_clip in (scores, reference.events, reference.durations, reference.unjudged)
        )
        truth = Reference(events, durations, 60, unjudged=unjudged)
        expected.append((psds(drawn, truth).value, event_map(drawn, truth)))
    psds1, event_maps = np.transpose(expected)
    resampled = resampled_metrics(scores, reference, draws)
    assert min(psds1) > 0.1
    np.testing.assert_allclose(resampled.psds1, psds1, atol=1e-9)
    np.testing.assert_allclose(resampled.event_map, event_maps, atol=0.01)
    as_they_are = resampled_metrics(scores, reference, np.ones((1, 60), int))
    assert as_they_are.event_map[0] == pytest.approx(event_map(scores, reference))
