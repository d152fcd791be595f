import math

import numpy as np
import pytest

from pmam_plugin.labelling.segments import at_most, excerpts_of
from pmam_plugin.labelling.strategies import Pool, choose


def pool(amounts, peaks=None, labelled=(), present=(), neighbourhoods=None, likeness=()):
    count = len(amounts)
    peaks = np.zeros((count, 0)) if peaks is None else np.array(peaks)
    classes = np.zeros(peaks.shape, bool)
    for place in present:
        classes[place] = True
    neighbourhoods = np.arange(count) if neighbourhoods is None else np.array(neighbourhoods)
    is_labelled = np.isin(np.arange(count), labelled)
    return Pool(
        np.ones(count), neighbourhoods, np.array(amounts, float), peaks, is_labelled, classes, np.array(likeness)
    )


def numbers(picks):
    return [pick.number for pick in picks]


@pytest.mark.parametrize("seed", range(5))
def test_coverage_is_the_greedy_choice_for_its_objective(seed):
    amounts = np.random.default_rng(seed).random((30, 6)) ** 4 * 16
    taken = [0, 1]
    for _ in range(10):
        left = [number for number in range(30) if number not in taken]
        taken.append(max(left, key=lambda new: sum(math.log(1 + total) for total in amounts[[*taken, new]].sum(0))))
    assert numbers(choose(pool(amounts, labelled=[0, 1]), 10, ["coverage"])) == taken[2:]


def test_a_rare_prototype_is_covered_before_a_common_one_is_repeated():
    assert 99 in numbers(choose(pool([[8, 8, 0]] * 99 + [[0, 14, 2]]), 2, ["coverage"]))


def test_the_class_with_the_fewest_examples_gets_its_most_doubtful_stretch():
    peaks = [[1, 0], [0.5, 0], [0, 0.99], [0, 0.45], [0, 0.01]]
    picks = choose(pool([[1]] * 5, peaks, labelled=[0], present=[(0, 0)]), 2, ["doubtful"])
    assert [(pick.number, pick.column) for pick in picks] == [(3, 1), (1, 0)]


def test_the_unfamiliar_is_likely_of_the_class_and_unlike_its_examples():
    amounts = [[16, 0, 0], [16, 0, 0], [0, 16, 0], [0, 0, 16]]
    chosen = pool(amounts, [[1], [0.9], [0.6], [0.01]], labelled=[0], present=[(0, 0)])
    assert numbers(choose(chosen, 1, ["unfamiliar"])) == [2]


def test_a_neighbour_of_what_is_taken_waits():
    chosen = pool([[1]] * 3, [[0.5], [0.45], [0.3]], neighbourhoods=[0, 0, 1])
    assert numbers(choose(chosen, 99, ["doubtful"])) == [0, 2, 1]


def test_likeness_ranks_by_the_nearest_example_and_takes_neighbours_too():
    likeness = [[0.9, 0.1], [0.6, 0.6], [-0.2, 0.8], [1, 1], [-1, -1]]
    chosen = pool([[1]] * 5, labelled=[3], neighbourhoods=[0, 1, 0, 2, 3], likeness=likeness)
    assert [(pick.number, pick.column) for pick in choose(chosen, 99, ["like"])] == [(0, 0), (2, 1), (1, 0), (4, 0)]


def test_stretches_tile_their_spans_and_a_sample_spreads_over_the_season():
    (excerpt,) = excerpts_of("short", [(0, 5.004)], 3)
    assert excerpt.segments == [(0, 2.502), (2.502, 5.004)]
    excerpts = excerpts_of("long", [(0, 36_000)], 3)
    assert [stretch for one in excerpts for stretch in one.segments] == [(at, at + 3) for at in range(0, 36_000, 3)]
    sample = at_most(excerpts, 1, np.random.default_rng(0))
    assert [one.edges[0] // 600 for one in sample] == list(range(60))
