"""The attacks that `plan` can afford: those that make no query, and a short fit of the boundary."""

from collections import defaultdict
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from holdback.attacks.attack import ATTACKS, Attack, AttackerAccess
from holdback.attacks.measures import MATCHES_VICTIM, gap_closed
from holdback.core.errors import InputError
from holdback.core.progress import Progress
from holdback.core.stats import ratio_of_sums
from holdback.decide.attack_results import COPIED, LOOSEST_EPSILON, is_leak
from holdback.decide.plan.result import PlanAttack, PlanBase
from holdback.defences.defence import PrivateLayers
from holdback.defences.hardened import changed_tokens
from holdback.model import replay
from holdback.model.alignment import Alignment
from holdback.model.base_models import BaseModel
from holdback.model.batches import Row
from holdback.model.opening import Model, check_can_lend
from holdback.model.scoring import KeptStates, RowScores, score_models, scored_tokens
from holdback.model.stitching import StitchedModel
from holdback.model.weights import RandomInit

_WANTED_STDERR = 0.025
_MAX_ROWS = 128
_WHOLE_CURVE_DEPTH = 8


@dataclass(frozen=True)
class AlignedBase:
    base: BaseModel
    alignment: Alignment


@dataclass(frozen=True)
class Attempt:
    """A surrogate that is yet to be scored."""

    name: str
    layers: tuple[int, ...]
    surrogate: StitchedModel
    base: str | None = None
    query_tokens: int = 0
    trained_layers: tuple[int, ...] = ()
    trained_rows: frozenset[tuple[int, ...]] = frozenset()
    """Whole, even where it saw only the start of one."""


def curve_lengths(depth: int, *, every: bool) -> list[int]:
    """Each point costs the layers after it, so a deep model gets a few."""
    if every or depth <= _WHOLE_CURVE_DEPTH:
        return list(range(1, depth + 1))
    return sorted({1, *(round(depth * quarters / 4) for quarters in range(1, 5))})


def borrowing(victim: Model, bases: Sequence[AlignedBase], layers: tuple[int, ...]) -> Iterator[Attempt]:
    for each in bases:
        if why_cannot_lend(victim, each, layers) is None:
            surrogate = _start(ATTACKS["align"](), victim, layers, each)
            yield Attempt("align", layers, surrogate, each.base.name)


def why_cannot_lend(victim: Model, base: AlignedBase, layers: Sequence[int]) -> str | None:
    try:
        check_can_lend(base.base.model, victim, layers)
    except InputError as error:
        return error.cause
    return None


def describe_base(victim: Model, aligned: AlignedBase, rows: Sequence[Row]) -> PlanBase:
    obstacle = _why_unlike(victim, aligned)
    return PlanBase(
        name=aligned.base.name,
        alignment=aligned.alignment.outcome,
        summary=aligned.alignment.summary,
        obstacle=obstacle,
        can_harden=obstacle is None and victim.architecture.depth > 1 and not _uses_new_tokens(victim, aligned, rows),
        public=aligned.base.model.is_public,
        ancestor=aligned.base.model.ancestor,
    )


def _uses_new_tokens(victim: Model, aligned: AlignedBase, rows: Sequence[Row]) -> bool:
    """Hardening would have to publish their embeddings."""
    base = aligned.base.model
    tokenizer = victim.tokenizer
    changed = changed_tokens(victim, base)
    template = str(tokenizer.chat_template or "")
    used = {token for row in rows for token in row} | {tokenizer.bos_token_id, tokenizer.eos_token_id}
    used |= {index for index, text in changed.items() if text in template}
    return bool(used & changed.keys()) and max(changed) >= base.architecture.vocabulary_size


def _why_unlike(victim: Model, aligned: AlignedBase) -> str | None:
    base = aligned.base.model
    depth = victim.architecture.depth
    if aligned.alignment.outcome in ("aligned", "failed"):
        return "they are not in the same basis"
    if aligned.alignment.outcome == "unrelated":
        return aligned.alignment.summary
    if base.architecture.depth != depth or why_cannot_lend(victim, aligned, range(depth)):
        return "their layers differ in number or shape"
    if changed_tokens(victim, base).keys() - victim.tokenizer.added_tokens_decoder.keys():
        return "their vocabularies differ"
    return None


def judged(attack: PlanAttack, epsilon: float, fresh_loss: float) -> PlanAttack:
    """With no query the baseline is the start, so recovery is the advantage. With queries, only a whole copy counts."""
    if attack.recovery is None:
        return attack
    tolerance = COPIED if attack.query_tokens else min(epsilon, LOOSEST_EPSILON)
    is_useful = attack.loss < (attack.victim_loss + fresh_loss) / 2
    if attack.stderr is not None:
        low = attack.recovery - 2 * attack.stderr
        if is_leak(advantage_low=low, epsilon=tolerance, is_useful=is_useful):
            return replace(attack, verdict="leaks")
    if is_leak(advantage_low=attack.recovery, epsilon=tolerance, is_useful=is_useful):
        return replace(attack, check="few-rows")
    return attack


def without_queries(
    victim: Model, bases: Sequence[AlignedBase], layers: tuple[int, ...], seed: int, *, skip: bool
) -> tuple[list[Attempt], list[str]]:
    """Skipping, borrowing, and every other attack that has no stage; and why any cannot be tried."""
    attempts, not_tried = [], []
    if not skip:
        not_tried.append("skip: the published layers are the base's, so they give nothing that the base does not")
    elif _runs(skipping := _start(ATTACKS["skip"](), victim, layers, None), victim):
        attempts.append(Attempt("skip", layers, skipping))
    else:
        not_tried.append("skip: a public layer uses the keys of a private one, and cannot run without it")
    not_tried += [f"align: {reason}" for each in bases if (reason := why_cannot_lend(victim, each, layers))]
    lenders = [each for each in bases if why_cannot_lend(victim, each, layers) is None]
    for attack in (kind() for kind in ATTACKS if not kind.needs_boundary):
        usable = [] if attack.base == "unused" else lenders
        origins: Sequence[AlignedBase | None] = usable if usable or attack.base == "needed" else [None]
        for each in origins:
            if not attack.stages(access_of(victim, layers, each, seed)):
                surrogate = _start(attack, victim, layers, each, seed)
                attempts.append(Attempt(attack.name, layers, surrogate, each.base.name if each else None))
    return attempts, not_tried


def access_of(victim: Model, layers: tuple[int, ...], base: AlignedBase | None, seed: int) -> AttackerAccess:
    public = PrivateLayers(layers).public(victim.weights)
    return AttackerAccess(public, base.alignment.reference if base else None, seed=seed)


def _start(
    attack: Attack, victim: Model, layers: tuple[int, ...], base: AlignedBase | None, seed: int = 0
) -> StitchedModel:
    """Published parts are named as the victim's, so that all surrogates share them in memory."""
    access = access_of(victim, layers, base, seed)
    start = attack.start(access)
    own = [victim.weights if w is access.public and i not in layers else w for i, w in enumerate(start.layers)]
    return StitchedModel(victim.weights if start.shell is access.public else start.shell, tuple(own))


def _runs(stitched: StitchedModel, victim: Model) -> bool:
    """Layers that share keys pass them in a mapping. Only then is it worth reading every layer to find out."""
    ids = torch.zeros(1, 2, dtype=torch.long, device=victim.architecture.device)
    args, kwargs = replay.enter(victim.architecture, victim.parts.shell(victim.weights), ids).calls[-1]
    if not any(isinstance(each, MutableMapping) for each in (*args, *kwargs.values())):
        return True
    try:
        score_models([stitched], [(0, 0)], victim.parts)
    except KeyError:
        return False
    return True


@dataclass
class AttackScorer:
    """Scores surrogates against the victim, block by block. While an outcome is vague, all get the next look."""

    victim: Model
    bases: Sequence[AlignedBase]
    rows: Sequence[Row]
    blocks: Sequence[range]
    looks: Sequence[int]
    epsilon: float
    seed: int
    kept: KeptStates
    progress: Progress

    def __post_init__(self) -> None:
        self._whole = StitchedModel.whole(self.victim.weights)
        self._scores: dict[StitchedModel, RowScores] = defaultdict(lambda: RowScores.zeros(0))

    @property
    def reserved_rows(self) -> int:
        """A fit may not train on these first rows, so that it can be scored on them."""
        return max(self.blocks[0].stop, *(look for look in (0, *self.looks) if look <= min(32, len(self.rows) // 2)))

    def first_look(self, attempts: Sequence[Attempt]) -> dict[Attempt, PlanAttack]:
        return self._results(attempts, self.blocks[0].stop)

    def settle(self, attempts: Sequence[Attempt]) -> dict[Attempt, PlanAttack]:
        """They will stand side by side, so they all get the same rows."""
        for rows in self._looks_for(attempts):
            results = self._results(attempts, rows)
            if not self._needs_more_rows(list(results.values())):
                break
        return results

    def _results(self, attempts: Sequence[Attempt], rows: int) -> dict[Attempt, PlanAttack]:
        """An attempt whose loss is not finite is left out."""
        self._score(attempts, rows)
        return {each: result for each in attempts if (result := self._result(each, rows))}

    def _looks_for(self, attempts: Sequence[Attempt]) -> list[int]:
        """They end before the first row that a fit has trained on."""
        trained = {row for each in attempts for row in each.trained_rows}
        unseen = next((index for index, row in enumerate(self.rows) if tuple(row) in trained), len(self.rows))
        most = min(unseen, max(_MAX_ROWS, self.looks[0]))
        last = max(block.stop for block in self.blocks if block.stop <= most)
        return [*(look for look in self.looks if look < last), last]

    def nearest_base(self, attempts: Sequence[Attempt]) -> str | None:
        """The lender of the best of these surrogates."""
        if len(attempts) > 1:
            self._score(attempts, self.blocks[0].stop)
        best = min(attempts, key=lambda each: self._first_divergence(each.surrogate), default=None)
        return best.base if best else None

    def _starts(self, attempt: Attempt) -> dict[StitchedModel, str]:
        if attempt.base is None:
            return {StitchedModel.whole(RandomInit(self.victim.architecture, self.seed)): "a fresh model"}
        # A start that outsiders lack would hide what they gain, so it serves only the attack that borrows from it.
        bases = [each.base for each in self.bases]
        if any(base.is_public for base in bases):
            bases = [base for base in bases if base.is_public or base.name == attempt.base]
        return {base.start: base.start_name for base in bases}

    def _score(self, attempts: Sequence[Attempt], rows: int) -> None:
        wanted = dict.fromkeys(model for each in attempts for model in (each.surrogate, *self._starts(each)))
        todo = {
            block: [model for model in wanted if len(self._scores[model].loss) <= block.start]
            for block in self.blocks
            if block.start < rows
        }
        if not (work := sum(len(block) * (len(models) + 1) for block, models in todo.items() if models)):
            return
        names = ", ".join(dict.fromkeys(each.name for each in attempts))
        with self.progress.bar(f"Trying {names} on {rows:,} rows", work) as advance:
            for block, models in ((block, models) for block, models in todo.items() if models):
                some, parts = self.rows[block.start : block.stop], self.victim.parts
                more = score_models(models, some, parts, reference=self._whole, kept=self.kept, advance=advance)
                for model in (model for model in more if len(self._scores[model].loss) == block.start):
                    self._scores[model] = self._scores[model].followed_by(more[model])

    def _first_divergence(self, model: StitchedModel) -> float:
        return float(np.nan_to_num(self._scores[model].divergence[: self.blocks[0].stop].sum(), nan=np.inf))

    def _result(self, attempt: Attempt, rows: int) -> PlanAttack | None:
        # Of several bases, an attacker with nothing published would take the one nearest to the victim.
        starts = self._starts(attempt)
        origin = min(starts, key=self._first_divergence)
        own, start, victim = (self._scores[model] for model in (attempt.surrogate, origin, self._whole))
        if not np.isfinite([own.divergence[:rows], start.divergence[:rows]]).all():
            return None
        tokens = scored_tokens(self.rows[:rows])
        recovery = gap_closed(own.divergence[None, :rows], start.divergence[None, :rows], tokens)
        # A few rows seldom prove a gain, so its share is given, with its error, once it exceeds one standard error.
        gains = start.loss[:rows] - victim.loss[:rows]
        has_gain = (whole := ratio_of_sums(gains, tokens)).mean > max(whole.stderr or 0, MATCHES_VICTIM)
        gain = ratio_of_sums(start.loss[:rows] - own.loss[:rows], gains) if has_gain else None
        loss, start_loss, victim_loss = (float(each.loss[:rows].sum() / tokens.sum()) for each in (own, start, victim))
        return PlanAttack(
            name=attempt.name,
            recovery=recovery.mean if recovery else None,
            stderr=recovery.stderr if recovery else None,
            start=starts[origin],
            loss=loss,
            start_loss=start_loss,
            victim_loss=victim_loss,
            rows=rows,
            layers=attempt.layers,
            query_tokens=attempt.query_tokens,
            needs_boundary=bool(attempt.query_tokens),
            base=attempt.base,
            loss_recovery=gain.mean if gain else None,
            loss_recovery_stderr=gain.stderr if gain else None,
            trained_layers=attempt.trained_layers,
        )

    def _needs_more_rows(self, attacks: Sequence[PlanAttack]) -> bool:
        """An attack that is weaker than a clear leak with no query decides nothing, however vague it is."""
        clear_leaks = [
            each.recovery
            for each in attacks
            if not each.query_tokens and each.recovery and each.stderr is not None
            if each.recovery - 3 * each.stderr > self.epsilon
        ]
        floor = max(clear_leaks, default=-np.inf)
        return any(self._is_vague(each) and (each.recovery or 0) >= floor for each in attacks)

    def _is_vague(self, attack: PlanAttack) -> bool:
        if attack.recovery is None or attack.stderr is None:
            return False
        above = attack.recovery - (COPIED if attack.query_tokens else self.epsilon)
        undecided = 0 < above < 3 * attack.stderr or attack.stderr > _WANTED_STDERR > abs(above) - 3 * attack.stderr
        return undecided or attack.stderr > 2 * _WANTED_STDERR * max(1, abs(attack.recovery))
