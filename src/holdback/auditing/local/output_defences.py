"""Noise, rounding and top-k: the attacks that each is tried against, and what it costs honest users."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from holdback.auditing.geometry.alignment import align_affine
from holdback.auditing.geometry.arrays import centred, svd
from holdback.auditing.geometry.linear import Subspace, recover_linear
from holdback.auditing.local.black_box import BlackBox, ProbedOutputs
from holdback.auditing.result import LEAK_ERROR, DefenceAttempt, DefenceTrial, LayerAttack, OutputDefence
from holdback.core.progress import Progress
from holdback.core.results import Verdict
from holdback.core.stats import Floats
from holdback.guarding.logprobs import Dither

_MARGIN = 10
"""A cost must pass the budget by this factor to hold, since a better attacker than ours may exist."""
_MORE_PROMPTS = (4, 16)
_MOST_AVERAGES = 6
_NOISE_REACH = 8


@dataclass(frozen=True)
class LayerAttacks:
    box: BlackBox
    probe: ProbedOutputs
    subspace: Subspace
    truth: Floats
    """The true layer on the subspace's columns."""
    budget: int
    seed: int

    def against(self, defence: OutputDefence, setting: float) -> tuple[Verdict, tuple[DefenceAttempt, ...]]:
        if defence == "top-k":
            return self._against_top(int(setting))
        attempts = self._against_noise(setting) if defence == "noise" else self._against_rounding(int(setting))
        return attempts[-1].verdict, tuple(attempts)

    def _against_noise(self, deviation: float) -> list[DefenceAttempt]:
        """The guard's noise repeats, but a caller who can move the values, as by the temperature, gets new draws.

        The mean of n of those is drawn at once, as one reply with 1/√n of the noise.
        """
        table = self.probe.table[self.probe.linear.rows].astype(np.float64)
        noise, repeats = np.nan_to_num(defend(table, "noise", deviation, self.seed) - table) / deviation, 1
        attempts = [self._attempt("plain", table + deviation * noise, deviation)]
        while not attempts[-1].succeeds and len(attempts) <= _MOST_AVERAGES:
            repeats *= max(2, math.ceil(((attempts[-1].linear_error or 1) / LEAK_ERROR) ** 2))
            left = deviation / repeats**0.5
            attempts.append(self._attempt("averaging", table + left * noise, left, repeats))
        return attempts

    def _against_rounding(self, decimals: int) -> list[DefenceAttempt]:
        """A repeated prompt is rounded the same way, so the attacker asks new ones."""
        table, deviation = self.probe.table[self.probe.linear.rows], 10.0**-decimals / 12**0.5
        attempts = [self._attempt("plain", table.round(decimals).astype(np.float64), deviation)]
        for factor in _MORE_PROMPTS:
            if not attempts[-1].succeeds:
                more = self._more_prompts[: factor * len(table)]
                attempts.append(self._attempt("more prompts", more.round(decimals), deviation))
        return attempts

    def _against_top(self, count: int) -> tuple[Verdict, tuple[DefenceAttempt, ...]]:
        """Each reply brings a new state's unknowns, so with no more values than that it shows nothing of the rank.

        logit_bias lifts any tokens into the top, and so gives whole vectors piece by piece.
        """
        rank, vocabulary = self.subspace.rank, len(self.box.tokens)
        verdict: Verdict = "holds" if count <= rank < vocabulary else "inconclusive"
        plain = DefenceAttempt(attack="plain", verdict=verdict, requests=None, effective_rank=None, linear_error=None)
        if count >= vocabulary:
            plain = self._attempt("plain", self.probe.table[self.probe.linear.rows].astype(np.float64), 0)
        requests = (rank + 1) * math.ceil(vocabulary / count)
        biased = DefenceAttempt(
            attack="logit bias",
            verdict=self._verdict(requests),
            requests=requests,
            effective_rank=None,
            linear_error=None,
            projected=True,
        )
        return plain.verdict, (plain, biased)

    @functools.cached_property
    def _more_prompts(self) -> Floats:
        count = _MORE_PROMPTS[-1] * len(self.probe.table)
        table: Floats = self.box.ask("defences", 0, count).at(self.probe.tokens).astype(np.float64)
        return table[np.isfinite(table[:, self.subspace.columns]).all(1)]

    def _attempt(self, attack: LayerAttack, served: Floats, deviation: float, repeats: int = 1) -> DefenceAttempt:
        subspace, requests = self.subspace, len(served) * repeats
        values = subspace.levelled(served)(served[:, subspace.columns])
        linear = recover_linear(values, noise=deviation, logits=subspace.logits, device=self.box.device)
        if linear.subspace and linear.subspace.basis.shape == subspace.basis.shape:
            basis = linear.subspace.basis
        else:
            basis = svd(centred(values, 0), self.box.device)[2][:, : subspace.rank]
        error = align_affine(basis, self.truth).relative
        verdict = self._verdict(requests) if error <= LEAK_ERROR else "inconclusive"
        return DefenceAttempt(
            attack=attack, verdict=verdict, requests=requests, effective_rank=linear.rank, linear_error=error
        )

    def _verdict(self, requests: int) -> Verdict:
        if requests <= self.budget:
            return "leaks"
        return "holds" if requests > _MARGIN * self.budget else "inconclusive"


_SETTINGS: list[tuple[OutputDefence, float]] = [
    *(("noise", deviation) for deviation in (0.001, 0.01, 0.1, 1.0)),
    *(("rounding", decimals) for decimals in (3.0, 2.0, 1.0, 0.0)),
    *(("top-k", count) for count in (100.0, 20.0, 5.0, 1.0)),
]


def try_defences(attacks: LayerAttacks, honest: Floats, seed: int, progress: Progress) -> tuple[DefenceTrial, ...]:
    """`honest` are the model's whole output vectors on ordinary text."""
    trials = []
    with progress.bar("Trying defences", len(_SETTINGS)) as advance:
        for defence, setting in _SETTINGS:
            verdict, attempts = attacks.against(defence, setting)
            served = defend(honest, defence, setting, seed)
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


def defend(vectors: Floats, defence: OutputDefence, setting: float, seed: int) -> Floats:
    if defence == "noise":
        # The guard's noise takes log-probabilities, which it keeps below zero.
        offset = max(0.0, float(np.nanmax(vectors)))
        if offset > 0:
            offset += _NOISE_REACH * setting
        return Dither(setting, str(seed).encode()).array(vectors - offset) + offset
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
