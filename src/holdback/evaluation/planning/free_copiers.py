"""The copiers that cost nothing: leave the private layers out, or borrow them from a relative."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from holdback.attacks.measures import gap_closed
from holdback.attacks.relatives import NoRelative, Relative
from holdback.errors import InputError
from holdback.model.batches import Row
from holdback.model.opening import Model, check_can_lend
from holdback.model.scoring import RowScores, score_models, scored_tokens
from holdback.model.stitching import StitchedModel
from holdback.model.weights import RandomInit
from holdback.results.plan import PlanAttack
from holdback.run.progress import Progress

_WANTED_STDERR = 0.025
_MOST_LOOKS = 3


@dataclass(frozen=True)
class _Attempt:
    name: str
    replica: StitchedModel
    start: StitchedModel
    start_name: str


def try_free_copiers(
    victim: Model,
    relative: Relative | NoRelative,
    layers: Sequence[int],
    rows: Sequence[Row],
    looks: Sequence[int],
    seed: int,
    progress: Progress,
) -> tuple[list[PlanAttack], list[str]]:
    """The copiers' results, and why any has none. One whose recovery is still vague gets the next look."""
    attempts, not_tried = _attempts(victim, relative, layers, seed)
    whole = StitchedModel.whole(victim.weights)
    scores: dict[StitchedModel, RowScores] = defaultdict(lambda: RowScores.zeros(0))
    copiers: dict[str, PlanAttack] = {}
    for start, stop in itertools.pairwise([0, *looks[:_MOST_LOOKS]]):
        if not attempts:
            break
        stitched_models = list(dict.fromkeys([whole, *(r for each in attempts for r in (each.replica, each.start))]))
        names = " and ".join(attempt.name for attempt in attempts)
        with progress.bar(f"Trying {names} on {stop:,} rows", len(stitched_models) * (stop - start)) as advance:
            more = score_models(stitched_models, rows[start:stop], victim.parts, reference=whole, advance=advance)
        scores.update({stitched: scores[stitched].followed_by(more[stitched]) for stitched in stitched_models})
        for attempt in attempts:
            replica, origin = scores[attempt.replica], scores[attempt.start]
            if np.isfinite([replica.divergence, origin.divergence]).all():
                copiers[attempt.name] = _result(attempt, scores[whole], replica, origin, rows[:stop])
            else:
                copiers.pop(attempt.name, None)
                not_tried.append(f"{attempt.name}: its loss was not finite")
        attempts = [a for a in attempts if a.name in copiers and (copiers[a.name].stderr or 0) > _WANTED_STDERR]
    return list(copiers.values()), not_tried


def _attempts(
    victim: Model, relative: Relative | NoRelative, layers: Sequence[int], seed: int
) -> tuple[list[_Attempt], list[str]]:
    whole, fresh = StitchedModel.whole(victim.weights), StitchedModel.whole(RandomInit(victim.architecture, seed))
    attempts, not_tried = [], []
    try:
        score_models([skipping := whole.replacing(layers, None)], [(0, 0)], victim.parts)
        attempts.append(_Attempt("skip", skipping, fresh, "a fresh model"))
    except KeyError:
        not_tried.append("skip: a public layer uses the keys of a private one, and cannot run without it")
    if isinstance(relative, NoRelative):
        return attempts, [*not_tried, f"relative: {relative.reason}"]
    try:
        check_can_lend(relative.model, victim, layers)
    except InputError as error:
        return attempts, [*not_tried, f"relative: {error.cause}"]
    borrowing = whole.replacing(layers, relative.model.weights)
    return [*attempts, _Attempt("relative", borrowing, relative.start, relative.start_name)], not_tried


def _result(
    attempt: _Attempt, victim: RowScores, replica: RowScores, start: RowScores, rows: Sequence[Row]
) -> PlanAttack:
    tokens = scored_tokens(rows)
    recovery = gap_closed(replica.divergence[None], start.divergence[None], tokens)
    return PlanAttack(
        name=attempt.name,
        recovery=recovery.mean if recovery else None,
        stderr=recovery.stderr if recovery else None,
        start=attempt.start_name,
        loss=float(replica.loss.sum() / tokens.sum()),
        start_loss=float(start.loss.sum() / tokens.sum()),
        victim_loss=float(victim.loss.sum() / tokens.sum()),
        rows=len(rows),
    )
