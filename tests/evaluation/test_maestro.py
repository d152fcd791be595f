import numpy as np
import pytest

from pmam_plugin.evaluation.metrics.maestro import join_chunks, maestro_metrics
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.labels.events import Event


def test_overlap_add_and_partial_auc_by_hand():
    def chunk(*values):
        return Scores(np.arange(5) / 2, np.array(values)[:, None], ("car",))

    scores = {
        "r-000000-000200": chunk(0.8, 1, 0.2, 0.2),
        "r-000100-000300": chunk(0.6, 0.6, 0.3, 0.3),
        "r-000200-000400": chunk(0.1, 0.1, 0, 0),
    }
    assert join_chunks(scores, {})["r"].values[:, 0] == pytest.approx([0.9, 0.4, 0.2, 0])
    events = {clip: [] for clip in scores} | {
        "r-000000-000200": [Event(0, 1, "car")],
        "r-000200-000400": [Event(0, 1, "car")],
    }
    metrics = maestro_metrics(scores, Reference(events, {}, 3))
    assert (metrics["mpauc"], metrics["mauc"]) == pytest.approx((0.5, 0.75))
