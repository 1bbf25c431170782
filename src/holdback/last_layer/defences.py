"""Noise, rounding and top-k: what each does to an output, and what it costs honest users."""

import numpy as np
from scipy.special import log_softmax

from holdback.last_layer.defence_copiers import Copiers
from holdback.results.model_audit import Defence, DefenceTrial
from holdback.run.progress import Progress
from holdback.stats import Floats

_SETTINGS: list[tuple[Defence, float]] = [
    *(("noise", deviation) for deviation in (0.001, 0.01, 0.1, 1.0)),
    *(("rounding", decimals) for decimals in (3.0, 2.0, 1.0, 0.0)),
    *(("top-k", count) for count in (100.0, 20.0, 5.0, 1.0)),
]


def try_defences(copiers: Copiers, honest: Floats, seed: int, progress: Progress) -> tuple[DefenceTrial, ...]:
    """`honest` are the model's whole output vectors on ordinary text."""
    random, trials = np.random.default_rng(seed), []
    with progress.bar("Trying defences", len(_SETTINGS)) as advance:
        for defence, setting in _SETTINGS:
            verdict, attempts = copiers.against(defence, setting)
            served = defend(honest, defence, setting, random)
            trial = DefenceTrial(
                defence=defence,
                setting=setting,
                verdict=verdict,
                attempts=attempts,
                divergence=divergence(served, honest),
                top1_changes=float(np.mean(served.argmax(1) != honest.argmax(1))),
            )
            trials.append(trial)
            advance(1)
    return tuple(trials)


def recommend(trials: tuple[DefenceTrial, ...]) -> DefenceTrial | None:
    return min((trial for trial in trials if trial.verdict == "holds"), key=lambda t: t.divergence, default=None)


def defend(vectors: Floats, defence: Defence, setting: float, random: np.random.Generator) -> Floats:
    if defence == "noise":
        return vectors + random.normal(0, setting, vectors.shape)
    if defence == "rounding":
        return vectors.round(int(setting))
    kept = min(int(setting), vectors.shape[1])
    least = np.partition(vectors, -kept, axis=1)[:, -kept, None]
    return np.where(vectors >= least, vectors, -np.inf)


def divergence(served: Floats, own: Floats) -> float:
    """KL(served ‖ own), which stays finite when tokens are cut."""
    shown = log_softmax(served, axis=1)
    gaps = np.subtract(shown, log_softmax(own, axis=1), where=np.isfinite(shown), out=np.zeros_like(shown))
    return max(0.0, float((np.exp(shown) * gaps).sum(1).mean()))
