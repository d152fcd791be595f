import numpy as np
import pytest

from pmam_plugin.evaluation.metrics.counting.coverage import CoverageIndex
from pmam_plugin.evaluation.metrics.counting.spans import Spans


@pytest.mark.parametrize("seed", range(5))
def test_the_index_finds_what_trying_every_class_finds(seed):
    rng = np.random.default_rng(seed)
    truth = [Spans.of(map(tuple, np.sort(rng.uniform(0, 500, 2 * count)).reshape(-1, 2))) for count in (1, 3, 40, 900)]
    onsets = rng.uniform(0, 500, 2000)
    spans = Spans(onsets, np.minimum(onsets + 10 ** rng.uniform(-3, 3, 2000), 500))
    expected = {(row, place) for place, events in enumerate(truth) for row in np.flatnonzero(events.cover(spans, 0.3))}
    found = CoverageIndex(truth, 501, 0.3).covering(spans)
    assert set(zip(found.spans, found.classes, strict=True)) == expected
