"""The selection rule and its early stopping, on losses whose true means are known."""

import numpy as np
import pytest

from holdback.core.stats import ratio_of_sums, ratio_over_seeds
from holdback.decide.plan.resilience import ERROR_RATE, FULL, VICTIM, Selector, default_rows, doubling_looks


class Simulated:
    """RS(full) is 10. Rows differ in length and in hardness, and each loss has skewed noise of its own."""

    def __init__(self, scores, seed=0, rows=1500, seed_offsets=(0, 0, 0)):
        generator = np.random.default_rng(seed)
        self.tokens = generator.integers(5, 200, rows).astype(float)
        hardness, offsets = generator.normal(0, 0.3, rows), np.array(seed_offsets)[:, None]

        def draw(mean):
            return (mean + hardness + generator.gamma(4, 0.25, rows) - 1 + np.zeros((3, 1))) * self.tokens

        self.truth = {tuple(range(n + 1)): draw(score) + offsets * self.tokens for n, score in enumerate(scores)}
        self.truth |= {VICTIM: draw(3), FULL: draw(10)}
        self.read = {}

    def losses(self, variant):
        return self.truth[variant][:, : self.read.get(variant, 0)]

    def measure(self, variants, rows):
        self.read |= {variant: max(rows, self.read.get(variant, 0)) for variant in variants}


def decide(scores, epsilon=0.2, **options):
    source = Simulated(scores, **options)
    selector = Selector(source, len(scores), doubling_looks(len(source.tokens)))
    selector.settle(epsilon)
    return selector.choose(epsilon), source.read[FULL]


@pytest.mark.parametrize(
    ("scores", "epsilon", "layers"),
    [
        ([11, 12, 13], 0.2, (0,)),
        ([5, 9.5, 5, 5, 5, 12], 0.2, (0, 1)),
        ([5, 6, 6.5], 0.2, None),
        ([5, 6.5, 9], 0.4, (0, 1)),
    ],
)
def test_the_smallest_passing_prefix_is_chosen_from_an_early_look(scores, epsilon, layers):
    choice, rows = decide(scores, epsilon)
    assert (choice.private_layers, choice.clear, rows <= 32) == (layers, True, True)


def test_a_wide_margin_is_settled_on_eight_rows():
    assert decide([11.8, 12])[1] == 8


def test_a_narrower_margin_reads_more_rows():
    (wide, few), (narrow, many), (tie, all_rows) = (decide([score, 12]) for score in (9, 8.15, 8))
    assert few < many < all_rows
    assert (wide.clear, narrow.clear, tie.clear) == (True, True, False)


def test_seeds_that_disagree_make_it_too_close_without_reading_on():
    choice, rows = decide([9, 20], seed_offsets=(-2, 0, 2))
    assert (choice.private_layers, choice.clear, rows <= 16) == ((0,), False, True)


def test_a_tie_whose_seeds_disagree_is_given_up_long_before_the_last_row():
    outcomes = [decide([8, 12], seed=seed, seed_offsets=(-0.5, 0, 0.5)) for seed in range(40)]
    assert not any(choice.clear for choice, _ in outcomes)
    assert np.median([rows for _, rows in outcomes]) <= 64


def test_a_shorter_prefix_that_may_pass_is_read_on_although_a_longer_one_is_hopeless():
    for seed in range(20):
        source = Simulated([8.3, 9], seed=seed)
        source.truth[0, 1] += np.array([[-4], [0], [4]]) * source.tokens
        selector = Selector(source, 2, doubling_looks(1500))
        selector.settle(0.2)
        assert (selector.choose(0.2).private_layers, selector.choose(0.2).clear) == ((0,), True)


def test_giving_up_keeps_the_choices_that_reading_on_makes_clear(monkeypatch):
    generator = np.random.default_rng(0)
    cases = [
        {"scores": list(generator.normal(8, 1, 3)), "seed": seed, "seed_offsets": generator.normal(0, 0.3, 3)}
        for seed in range(200)
    ]
    giving_up = [decide(**case)[0] for case in cases]
    monkeypatch.setattr(Selector, "_hopeless", lambda *_: False)
    reading_on = [decide(**case)[0] for case in cases]
    clear = [(one, other) for one, other in zip(giving_up, reading_on, strict=True) if other.clear]
    assert len(clear) > 80
    assert [one for one, _ in clear] == [other for _, other in clear]


@pytest.mark.parametrize(
    ("parameters", "tokens", "rows"),
    [(10**5, 100, 1500), (14 * 10**6, 100, 128), (82 * 10**6, 36, 64), (7 * 10**9, 500, 32)],
)
def test_a_larger_model_or_longer_rows_get_fewer_rows_by_default(parameters, tokens, rows):
    assert default_rows(np.full(1500, tokens), parameters) == rows
    assert default_rows(np.full(5, tokens), parameters) == 5


@pytest.mark.parametrize("rows", [32, 64, 1500])
def test_stopping_early_keeps_the_error_rate(rows):
    """Both prefixes lie just under the threshold, the hardest case, so any clear pass is an error."""
    choices = [decide([7.999, 7.999], seed=seed, rows=rows)[0] for seed in range(400)]
    assert np.mean([choice.clear and choice.private_layers is not None for choice in choices]) <= ERROR_RATE


def test_a_few_heavy_tailed_rows_do_not_settle_a_tie():
    """Most rows lie above the threshold and a few far below it, so that eight of them often look alike."""
    wrong = 0
    for seed in range(300):
        source = Simulated([8, 12], seed=seed, rows=64)
        tail = np.random.default_rng(seed).lognormal(0, 1, 64) - np.exp(0.5)
        source.truth[(0,)] -= (tail + 0.001) * source.tokens
        selector = Selector(source, 2, doubling_looks(64))
        selector.settle(0.2)
        wrong += source.read[FULL] < 32 and selector.choose(0.2).private_layers == (0,)
    assert wrong / 300 <= ERROR_RATE / 5


def test_intervals_cover_the_true_mean():
    generator, over_rows, over_seeds = np.random.default_rng(0), [], []
    for _ in range(1000):
        tokens = generator.integers(5, 200, 40).astype(float)
        sums = (4 + generator.normal(0, 0.5, 40)) * tokens
        over_rows.append(ratio_of_sums(sums, tokens).interval())
        over_seeds.append(ratio_over_seeds(sums + generator.normal(0, 0.3, (3, 1)) * tokens, tokens).interval())
    for intervals in (over_rows, over_seeds):
        assert 0.91 < np.mean([low < 4 < high for low, high in intervals]) < 0.98
