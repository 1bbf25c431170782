"""The attacks, at one budget, against sets of private layers. All sets share the victim's answers and the baselines."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from holdback.attacks.attack import Attack, AttackerAccess, Stage
from holdback.attacks.oracle import Oracle
from holdback.attacks.suite import LORA_RANK
from holdback.core.cache import digest
from holdback.core.disk import bytes_in, require_room
from holdback.core.errors import InputError
from holdback.core.progress import duration
from holdback.core.results import worst
from holdback.core.words import layer_ranges, name_layers
from holdback.decide import policy
from holdback.decide.assessment import Assessment
from holdback.decide.attack_results import AttackResult, Trial
from holdback.decide.engine.forecast import forecast
from holdback.decide.engine.queries import QuerySchedule, QuerySource, count_tokens
from holdback.decide.engine.surrogates import DIVERGENCE, Surrogate, SurrogateTrainer, Training
from holdback.decide.engine.testbed import Testbed
from holdback.decide.engine.verdicts import FAILED_TO_LEARN, OUT_OF_REACH, Baseline, Judge, flagged
from holdback.defences.defence import Defence, PrivateLayers
from holdback.defences.hardened import compare_with_base, nearest
from holdback.defences.records import BaseEquality
from holdback.model.alignment import Alignment, align
from holdback.model.base_models import BaseModel
from holdback.model.opening import check_can_lend
from holdback.model.stitching import StitchedModel
from holdback.model.weights import RandomInit

# A baseline's random weights are its own, as another person's would be.
_BASELINE_SEEDS = 2**32


class Release:
    """What one defence publishes, and what an attacker can work out from that with no query."""

    def __init__(self, testbed: Testbed, defence: Defence) -> None:
        self.defence, self.public, self._testbed = defence, defence.public(testbed.victim.weights), testbed
        self._alignments: dict[BaseModel, Alignment] = {}
        self._equalities: dict[BaseModel, BaseEquality] = {}

    @property
    def defence_name(self) -> str | None:
        defence = self.defence
        if isinstance(defence, PrivateLayers):
            return None
        return defence.name if defence.strength is None else f"{defence.name} at {defence.strength:g}"

    @property
    def label(self) -> str:
        private = f"{name_layers(self.public.private) if self.public.has_shell else 'everything'} private"
        return f"{private} and {self.defence_name}" if self.defence_name else private

    @property
    def folder(self) -> str:
        ranges = layer_ranges(self.public.private) if self.public.has_shell else "everything"
        # A file name holds 255 bytes.
        return f"private-{ranges if len(ranges) < 150 else digest(ranges)}" + f"-{self.defence.name}" * bool(
            self.defence_name
        )

    @property
    def bases(self) -> Sequence[BaseModel]:
        """The control compares training from nothing with itself."""
        return self._testbed.bases.usable if self.public.has_shell else ()

    def baseline_bases(self, start: BaseModel | None) -> list[BaseModel]:
        """What an attack from `start` is compared with. A base that outsiders lack would hide a leak to them.

        Where none is known to be public they all count, since nothing holds then and a leak is a leak either way.
        """
        if not any(base.is_public for base in self.bases):
            return list(self.bases)
        return [base for base in self.bases if base.is_public or base is start]

    def assess(self, attacks: Sequence[AttackResult]) -> Assessment:
        testbed = self._testbed
        return policy.assess_attacks(
            self.threat, attacks, testbed.options.settings(), self.equality, testbed.bases.ancestry
        )

    @property
    def threat(self) -> policy.ThreatModel:
        testbed = self._testbed
        return policy.ThreatModel(
            deployment="split" if testbed.options.deployment == "split" else "hosted",
            fingerprint=testbed.victim.summary.fingerprint,
            private_layers=self.public.private if self.public.has_shell else None,
            outputs=testbed.options.outputs,
            base=testbed.bases.status,
            defence=self.defence_name,
        )

    @property
    def equality(self) -> BaseEquality | None:
        """With the nearest base. The files are compared, so it says nothing of a defence that publishes others."""
        weights = self._testbed.victim.weights
        if self.defence.deployed(weights) is not weights:
            return None
        return nearest(map(self.equality_with, self.bases))

    def equality_with(self, base: BaseModel) -> BaseEquality:
        if base not in self._equalities:
            self._equalities[base] = compare_with_base(self._testbed.victim, base.model, self.public.private)
        return self._equalities[base]

    def alignment(self, base: BaseModel) -> Alignment:
        if base not in self._alignments:
            self._testbed.progress.note(f"Aligning the published weights with {base.name}")
            readable = [index for index in range(self.public.architecture.depth) if index not in self.public.private]
            self._alignments[base] = align(self.public, base.weights, readable)
        return self._alignments[base]


@dataclass(frozen=True)
class _Way:
    """A way to train with nothing published."""

    name: str
    description: str
    base: BaseModel | None
    stages: tuple[Stage, ...]


class Evaluation:
    def __init__(self, testbed: Testbed, budget: int, error_rate: float = 0.05, *, coarse: bool = False) -> None:
        self._coarse = coarse
        self._testbed, self._cache = testbed, testbed.cache / f"budget-{budget}"
        self._source = QuerySource(testbed.victim, testbed.options, testbed.texts, budget, testbed.hardware)
        self.method = testbed.method(budget, max(0, self._source.sampler.tokens), error_rate)
        self._seeds = range(testbed.options.seed, testbed.options.seed + self.method.seeds)

    def __enter__(self) -> "Evaluation":
        testbed, cache = self._testbed, self._cache
        queries, sampled = self._source.draw(cache / "samples", testbed.progress)
        self.method = replace(self.method, query_tokens=count_tokens(queries), sampled_tokens=sampled)
        logits = testbed.options.outputs == "logits"
        self._oracle = Oracle(testbed.victim, queries, logits, testbed.world, cache / "answers", testbed.progress)
        schedule = QuerySchedule(self._oracle.rows, self.method, coarse=self._coarse)
        self._trainer = SurrogateTrainer(testbed, self.method, schedule, cache)
        # Counting tokens needs no query, so a starved budget must not make this yardstick easy to beat.
        unscored = {*self._oracle.rows, *(example.ids for example in testbed.texts.for_queries)}
        self.frequency_divergence = cache.once(
            "frequency", float, lambda: testbed.scorer.frequency_divergence(unscored)
        )
        self._judge = Judge(
            milestones=schedule.milestones,
            halfway=schedule.halfway,
            tokens=testbed.scorer.tokens,
            victim_losses=testbed.victim_losses,
            frequency_divergence=self.frequency_divergence,
            epsilon=testbed.options.epsilon,
            error_rate=self.method.error_rate,
            victim_benchmarks=testbed.inspector.victim_scores() if testbed.options.benchmarks.tasks else None,
        )
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            (self._cache / "answers").drop()
            (self._cache / "checkpoints").drop()

    def announce(self, releases: Sequence[Release], attacks: Sequence[Attack], *, at_most: bool) -> None:
        """Say what the run will cost, or refuse it if the disk cannot hold it, before the queries are drawn."""
        testbed = self._testbed
        baselines = 6.0 * testbed.victim.architecture.parameters * (2 * len(testbed.bases.usable) or 1)
        training = sum(self._flops_per_token(attack, release) for release in releases for attack in attacks)
        expected = forecast(testbed, self._source.sampler, self.method, baselines + training)
        if training:
            require_room(testbed.cache.path, expected.disk - bytes_in(testbed.cache.path), "lower --budget")
        testbed.progress.note(expected.sentence(at_most=at_most))

    def trial(self, release: Release, attacks: Sequence[Attack], *, stop_at_leak: bool = False) -> Trial:
        testbed, began = self._testbed, time.monotonic()
        oracle = self._oracle.behind(release.defence, gives_boundary=self._access(release).sees_boundary)
        work, results = [self._flops_per_token(attack, release) for attack in attacks], []
        for done, attack in enumerate(attacks, 1):
            with testbed.progress.step(done, len(attacks)):
                results.append(result := self._attack(attack, release, oracle))
                if stop_at_leak and result.verdict == "leaks":
                    testbed.progress.note(f"{attack.name} with {release.label}: leaks")
                    break
                left = (time.monotonic() - began) * sum(work[done:]) / (sum(work[:done]) + max(work) + 1)
                outlook = f"; about {duration(left)} left" if left >= 1 and any(work[:done]) else ""
                testbed.progress.note(f"{attack.name} with {release.label}: {result.verdict}{outlook}")
        oracle.forget_defence()
        self._trainer.forget_weights()
        return Trial(
            layers=release.public.private,
            verdict=release.assess(results).verdict,
            attacks=tuple(results),
            defence=release.defence_name,
            defence_cost=testbed.cost_of(release.defence) if release.defence_name else None,
        )

    def _access(self, release: Release, base: BaseModel | None = None, seed: int = 0) -> AttackerAccess:
        sees_boundary = self._testbed.options.deployment == "split" and bool(release.defence.exposed())
        return AttackerAccess(release.public, release.alignment(base).reference if base else None, sees_boundary, seed)

    def _flops_per_token(self, attack: Attack, release: Release) -> float:
        """Random weights stand in for a base, whose alignment is not needed to count arithmetic."""
        access, bases = self._access(release), len(release.bases) * (attack.base != "unused")
        access = replace(access, base=access.random if bases or attack.base == "needed" else None)
        whole = StitchedModel.whole(access.random)
        return max(1, bases) * sum(stage.flops_per_token(whole) for stage in attack.stages(access))

    def _attack(self, attack: Attack, release: Release, oracle: Oracle) -> AttackResult:
        """From each base that it can use. The worst verdict stands."""
        testbed, usable, obstacles = self._testbed, [], []
        blank = AttackResult(
            name=attack.name,
            verdict="inconclusive",
            reason="",
            given=attack.description,
            query_tokens=self.method.query_tokens,
            revision=attack.revision,
            needs_boundary=attack.needs_boundary
            or (attack.adapts_to_boundary and testbed.options.deployment == "split"),
            adapts_to_boundary=attack.adapts_to_boundary,
            base_use=attack.base,
        )
        if attack.base != "unused":
            obstacles = list(testbed.bases.unusable)
            for base in release.bases:
                try:
                    check_can_lend(base.model, testbed.victim, release.public.private)
                    usable.append(base)
                except InputError as error:
                    obstacles.append(error.cause)
        if attack.base == "needed" and not usable:
            return flagged(blank, "unusable-base", "; ".join(obstacles))
        origins: list[BaseModel | None] = [*usable] or [None]
        result = _worst([self._from(attack, release, oracle, base, blank) for base in origins])
        return flagged(result, "unusable-base", obstacles[0]) if obstacles and result.verdict == "holds" else result

    def _from(
        self, attack: Attack, release: Release, oracle: Oracle, base: BaseModel | None, blank: AttackResult
    ) -> AttackResult:
        origin = self._origin(base) * (base is not None)
        trainings = [
            Training(
                name=attack.name,
                label=f"{attack.name} with {release.label}",
                folder=f"{release.folder}/{origin}".rstrip("/"),
                rates_folder=f"rates/{len(release.public.private)}-private-{release.defence.name}/{origin}",
                seed=seed,
                start=attack.start(access := self._access(release, base, seed)),
                stages=attack.stages(access),
                oracle=oracle,
                defence=release.defence,
            )
            for seed in self._seeds
        ]
        stages, alignment = trainings[0].stages, release.alignment(base) if base else None
        blank = replace(
            blank,
            query_tokens=blank.query_tokens if stages else 0,
            needs_boundary=blank.needs_boundary or not all(stage.reaches_head for stage in stages),
            start=self._start_name(base),
            base=base.name if base else None,
            notes=(f"Alignment with {base.name}: {alignment.summary}.",) if base and alignment else (),
        )
        starts, baselines = self._starts(base), self._baselines(release, base, stages)

        def attempt(nudge: int, ways: Sequence[Baseline]) -> AttackResult:
            return self._judge.result(blank, [self._trainer.train(each, nudge) for each in trainings], starts, ways)

        result = attempt(0, baselines)
        # Where a base exists, the attacks that start from it are the ones that could leak.
        outclassed = base is None and release.bases and (result.advantage_high or 0) < OUT_OF_REACH
        if result.verdict == "holds" and stages and not (self.method.learning_rate or outclassed):
            # The best rate for a short probe is not always the best for the whole budget, on either side.
            baselines = self._baselines(release, base, stages, nudges=(0, -1, 1))
            first, *others = (attempt(nudge, baselines) for nudge in (0, -1, 1))
            result = _worst([first, *(other for other in others if other.check not in FAILED_TO_LEARN)])
        if result.verdict != "holds" or alignment is None:
            return result
        if alignment.outcome == "failed" or (alignment.outcome == "unrelated" and self._useful(base)):
            return flagged(result, "not-aligned")
        public = [each for each in release.bases if each.is_public]
        only_given = all(each.model.ancestor.named_by == "owner" for each in public)
        named = [each.name for each in self._testbed.bases.ancestry.ancestors if each.named_by != "owner"]
        if public and only_given and named and all(release.alignment(each).outcome == "unrelated" for each in public):
            return flagged(result, "unusable-base", f"--base is unrelated, and the model's files name {named[0]}")
        return result

    def _baselines(
        self, release: Release, start: BaseModel | None, stages: Sequence[Stage], nudges: Sequence[int] = (0,)
    ) -> list[Baseline]:
        """All that is public apart from the release, with the attack's effort and its choices of method."""
        bases = release.baseline_bases(start)
        if not stages:
            origins = [*bases, None]
            return [Baseline(f"{self._start_name(base)}, untrained", self._starts(base)) for base in origins]
        trained = {way: self._baseline(way, 0) for way in self._ways(release, bases)}
        best = min(trained, key=lambda way: trained[way].divergence)
        more = [self._baseline(best, nudge) for nudge in nudges if nudge]
        if choosing := next((stage for stage in stages if stage.choose), None):
            (own,) = best.stages
            choices = (replace(own, share=stages[0].share), replace(own, choose=choosing.choose))
            way = _Way(f"{best.name}-choosing", f"{best.description}, on chosen queries", best.base, choices)
            more += [self._baseline(way, nudge) for nudge in nudges]
        return [*trained.values(), *more]

    def _ways(self, release: Release, bases: Sequence[BaseModel]) -> Iterator[_Way]:
        private = release.public.private
        for base in bases:
            origin, every_layer = self._origin(base), tuple(range(base.weights.architecture.depth))
            stages = {
                "trained whole": Stage(1e-4, name=origin),
                "with a LoRA": Stage(1e-3, every_layer, lora_rank=LORA_RANK, name=f"{origin}-lora"),
            }
            if private and private[-1] in every_layer and release.equality_with(base).equal:
                # Behind a hardened prefix, where the change lies is no secret.
                name = f"{origin}-{release.folder}"
                stages[f"with only {name_layers(private)} trained"] = Stage(3e-4, private, name=name)
            yield from (_Way(stage.name, f"{base.start_name}, {how}", base, (stage,)) for how, stage in stages.items())
        if not any(map(self._useful, bases)):
            yield _Way("fresh", "a fresh model, trained whole", None, (Stage(3e-3, name="fresh"),))

    def _baseline(self, way: _Way, nudge: int) -> Baseline:
        trainings = (
            Training(
                name=way.name,
                label=f"Baseline from {way.description}",
                folder="baseline",
                rates_folder="rates/baseline",
                seed=seed,
                start=self._start(way.base, seed),
                stages=way.stages,
                oracle=self._oracle,
            )
            for seed in self._seeds
        )
        return Baseline(way.description, [self._trainer.train(training, nudge) for training in trainings])

    def _start(self, base: BaseModel | None, seed: int) -> StitchedModel:
        fresh = RandomInit(self._testbed.victim.architecture, _BASELINE_SEEDS + seed)
        return base.start if base else StitchedModel.whole(fresh)

    def _start_name(self, base: BaseModel | None) -> str:
        return base.start_name if base else "a fresh model"

    def _starts(self, base: BaseModel | None) -> list[Surrogate]:
        names = {seed: self._origin(base) if base else f"fresh-{seed}" for seed in self._seeds}
        return [self._trainer.untrained(name, self._start(base, seed)) for seed, name in names.items()]

    def _useful(self, base: BaseModel | None) -> bool:
        """Whether it beats a model of token frequencies with no training."""
        curve = self._starts(base)[0].curve
        return bool(curve) and sum(curve[0][DIVERGENCE]) / self._testbed.scorer.tokens.sum() < self.frequency_divergence

    def _origin(self, base: BaseModel | None) -> str:
        number = self._testbed.bases.usable.index(base) if base else 0
        return f"relative-{number + 1}" if number else "relative"


def _worst(results: Sequence[AttackResult]) -> AttackResult:
    """Among those with the worst verdict, the nearest to the victim."""
    verdict = worst(result.verdict for result in results)
    return min((result for result in results if result.verdict == verdict), key=lambda result: result.divergence)
