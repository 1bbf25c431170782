"""The copiers that learn from the victim's text or logits alone, and the baselines that they are held against."""

from holdback.attacks.interface import Approach, Copier, Given
from holdback.model.architecture import Architecture
from holdback.model.stitching import StitchedModel
from holdback.model.weights import RandomInit
from holdback.training.objectives import Objective

# A baseline's random weights are its own, as another person's would be.
_BASELINE_SEEDS = 2**32


def _finetune(given: Given, seed: int) -> Approach:
    published = given.published
    stitched = published.filled_from(RandomInit(published.architecture, seed))
    return Approach(stitched, None, given.answers, 1e-3 if published.has_shell else 3e-3)


def _frozen(given: Given, seed: int) -> Approach:
    published = given.published
    return Approach(
        published.filled_from(RandomInit(published.architecture, seed)), published.private, given.answers, 3e-3
    )


def _skip(given: Given, _seed: int) -> Approach:
    return Approach(
        StitchedModel.whole(given.published).replacing(given.published.private, None), None, given.answers, 1e-3
    )


def _relative(given: Given, _seed: int) -> Approach:
    assert given.relative is not None
    return Approach(given.published.filled_from(given.relative), given.published.private, given.answers, 3e-4)


FINETUNE = Copier("finetune", "the victim's answers; it trains the whole model from random private layers", _finetune)
FROZEN = Copier("frozen", "the victim's answers; it trains random private layers and nothing else", _frozen)
SKIP = Copier("skip", "the victim's answers; it leaves the private layers out and trains the rest", _skip)
RELATIVE = Copier(
    "relative",
    "the victim's answers and a public relative; it borrows the private layers and trains those",
    _relative,
    from_relative=True,
)


def fresh_baseline(architecture: Architecture, answers: Objective, seed: int) -> Approach:
    return Approach(StitchedModel.whole(RandomInit(architecture, _BASELINE_SEEDS + seed)), None, answers, 3e-3)


def relative_baseline(start: StitchedModel, answers: Objective) -> Approach:
    return Approach(start, None, answers, 1e-4)
