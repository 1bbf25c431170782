"""Which prefixes the search trains, on curves of the gain that are known."""

import math

import pytest

from holdback.ship.harden.search import GuidedSearch, shortest_prefix


def search(depth, keep, in_trial, in_full):
    """The prefix that is found, and those that were trained in full."""
    trained = []
    found = GuidedSearch(depth, keep, in_trial, lambda count: trained.append(count) or in_full(count)).shortest()
    assert len(set(trained)) == len(trained)
    return found, trained


def test_the_plain_search_finds_the_shortest_in_few_tries():
    for depth in range(2, 41):
        for needed in range(1, depth + 1):
            tried = []
            found = shortest_prefix(depth, lambda count: tried.append(count) or count >= needed)  # noqa: B023
            assert found == (needed if needed < depth else None)
            assert len(set(tried)) == len(tried) <= 8


@pytest.mark.parametrize("share_left", [0.1, 0.3, 0.5, 0.9])
@pytest.mark.parametrize("depth", [2, 4, 12, 32])
def test_trials_lead_to_the_shortest_prefix_however_much_a_full_run_adds(depth, share_left):
    def in_full(count):
        return 1 - share_left * math.exp(-4 * count / depth)

    for needed in range(1, depth + 1):
        keep = in_full(needed) - 1e-9
        found, trained = search(depth, keep, lambda count: 1 - math.exp(-4 * count / depth), in_full)
        assert found == (needed if needed < depth else None)
        assert len(trained) <= 3
        assert (found or depth - 1) in trained


@pytest.mark.parametrize("in_trial", [lambda _: 0, lambda _: 1, lambda count: count % 2, lambda count: 1 / count])
def test_whatever_trials_say_only_a_full_run_decides(in_trial):
    for needed in range(1, 33):
        found, trained = search(32, 0.9, in_trial, lambda count: 0.95 if count >= needed else 0.85)  # noqa: B023
        # Erratic trials can cost layers. They never pass a prefix that keeps too little, or refuse a model.
        assert found >= needed if needed < 32 else found is None
        assert (found or 31) in trained
        assert len(trained) <= 11


def test_a_longest_prefix_that_trains_badly_does_not_hide_a_short_one():
    found, _ = search(8, 0.9, lambda count: 0.75 if count < 7 else 0.1, lambda count: 0.93 if count < 7 else 0.8)
    assert found == 1
