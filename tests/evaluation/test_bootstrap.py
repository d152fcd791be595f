from dataclasses import replace

import numpy as np
import pytest
from made_up_systems import random_system

from pmam_plugin.evaluation.metrics.bootstrap import draw_resamples, resampled_metrics, resampled_mpauc
from pmam_plugin.evaluation.metrics.maestro import recording_metrics
from pmam_plugin.evaluation.metrics.summary import event_map, psds
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.labels.events import Event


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


@pytest.mark.parametrize("seed", range(3))
def test_mpauc_by_recording_agrees_with_scoring_each_resample_afresh(seed):
    rng, classes = np.random.default_rng(seed), ("car", "footsteps", "wind_blowing")
    scores, events = {}, {}
    for take in range(5):
        seconds = int(rng.integers(20, 60))
        present = rng.random((seconds, 3)) < [0.4, 0.2, 0.5 * (take == 0)]  # some resamples lack the last class
        values = (present + rng.normal(0, 0.6, present.shape)).round(1)  # with ties
        scores[f"street_{take}"] = Scores(np.minimum(np.arange(seconds + 1), seconds - 0.5), values, classes)
        events[f"street_{take}"] = [
            Event(at, at + 0.5, classes[column]) for at, column in np.argwhere(present).tolist()
        ]

    def by_chunk(recordings):
        return Reference({f"{copy}-0-6000": events[name] for copy, name in recordings.items()}, {}, len(recordings))

    draws, expected = draw_resamples(5, 12, seed), []
    for times in draws:
        copies = {f"{name}_{n}": name for name, count in zip(scores, times, strict=True) for n in range(count)}
        expected.append(recording_metrics({copy: scores[name] for copy, name in copies.items()}, by_chunk(copies)))
    assert {len(metrics["per_class"]) for metrics in expected} == {2, 3}
    resampled = resampled_mpauc(scores, by_chunk({name: name for name in reversed(scores)}), draws)
    np.testing.assert_allclose(resampled, [metrics["mpauc"] for metrics in expected], atol=1e-9)
