"""Every number of "The Geometry of Last-Layer Model Stealing", by the paper's own plain method."""

from collections.abc import Callable

import numpy as np

from holdback.papers import geometry_below, geometry_last_layer
from holdback.papers.outcome import Outcome
from holdback.papers.toys import OneLayer, TwoLayers
from holdback.run.run import Run
from holdback.settings.reproduce import ReproductionSettings


def reproduce(settings: ReproductionSettings, run: Run) -> Outcome:
    progress = run.progress
    first, second = np.random.default_rng(settings.seed), np.random.default_rng(settings.seed + 1)
    one, two = OneLayer.draw(first), TwoLayers.draw(second)
    parts: tuple[Callable[[], Outcome], ...] = (
        lambda: geometry_last_layer.width(one, first),
        lambda: geometry_last_layer.recovery(one, first),
        lambda: geometry_last_layer.noise(one, first),
        lambda: geometry_last_layer.effective_rank(one, first),
        lambda: geometry_below.bottleneck(one, two, second),
        lambda: geometry_below.wall(two, second),
    )
    outcome = Outcome(not_tried=("GPT-2: its rank of 757 is quoted from other work; holdback audit measures it",))
    with progress.bar("Measuring the toy models", len(parts)) as advance:
        for part in parts:
            outcome += part()
            advance(1)
    return outcome
