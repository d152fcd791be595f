import numpy as np
import pytest
import torch

from pmam_plugin.config.decoding_settings import DecodeSettings
from pmam_plugin.evaluation.scores import Scores, average
from pmam_plugin.models.network import Detection
from pmam_plugin.prediction.scorer import decode


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"clip_score": "ignore"}, [0.2, 0.8]),
        ({"clip_score": "multiply"}, [0.07, 0.28]),
        ({"clip_score": "minimum"}, [0.2, 0.35]),
        ({"clip_score": "only"}, [0.35, 0.35]),
        ({"clip_score": "ignore", "clip_threshold": 0.3}, [0.2, 0.8]),
        ({"clip_score": "ignore", "clip_threshold": 0.4}, [0, 0]),
    ],
)
def test_what_the_clip_score_does_to_the_frames(settings, expected):
    detection = Detection(torch.tensor([[[0.2], [0.8]]]).logit(), torch.tensor([[[3.0], [1]]]))
    scores = decode(detection, torch.ones(1, 2, dtype=torch.bool), DecodeSettings(temperature=1, **settings))
    assert scores.flatten().tolist() == pytest.approx(expected)


def test_scores_are_averaged_over_time_whatever_their_frames_and_columns():
    fine = Scores(np.array([0, 1, 2, 3.0]), np.array([[0.0, 1], [0, 1], [0, 1]]), ("a", "b"))
    coarse = Scores(np.array([0, 1.5, 3]), np.array([[0, 0.2], [1, 0.6]]), ("b", "a"))
    np.testing.assert_allclose(average([fine, coarse]).values, [[0.1, 0.5], [0.2, 0.75], [0.3, 1]])
