"""The attacks, at one budget, against sets of private layers. All sets share the victim's answers and the baselines."""

from collections.abc import Sequence
from dataclasses import replace

from holdback.attacks.attack import Attack, Stage
from holdback.attacks.oracle import Oracle
from holdback.core.countdown import Countdown
from holdback.core.disk import bytes_in, require_room
from holdback.core.errors import InputError
from holdback.core.results import worst
from holdback.data.tokenising import count_tokens
from holdback.decide.attack_results import AttackResult, Trial
from holdback.decide.engine.baselines import Baselines, start_name
from holdback.decide.engine.forecast import forecast
from holdback.decide.engine.queries import QuerySchedule, QuerySource
from holdback.decide.engine.release import Release
from holdback.decide.engine.surrogates import Rate, SurrogateTrainer, Training
from holdback.decide.engine.testbed import Testbed
from holdback.decide.engine.verdicts import FAILED_TO_LEARN, OUT_OF_REACH, Baseline, Judge, flagged
from holdback.decide.engine.workload import BASELINES, SAMPLING, Workload, kind_of, trains
from holdback.decide.step_times import StepTimes
from holdback.model.base_models import BaseModel
from holdback.model.opening import check_can_lend

_NEIGHBOURING_RATES = (Rate.SLOWER, Rate.FASTER)


class Evaluation:
    """Entering it draws the queries. Leaving it without an error deletes the answers and the checkpoints."""

    def __init__(self, testbed: Testbed, budget: int, error_rate: float = 0.05, *, coarse: bool = False) -> None:
        """With `coarse`, surrogates are scored only as often as a verdict needs."""
        self._testbed = testbed
        self._coarse = coarse
        self._cache = testbed.cache / f"budget-{budget}"
        self._source = QuerySource(testbed.victim, testbed.options, testbed.texts, budget, testbed.hardware)
        self.method = testbed.method(budget, max(0, self._source.sampler.tokens), error_rate)
        self._seeds = range(testbed.options.seed, testbed.options.seed + self.method.seeds)
        self._countdown = Countdown({}, testbed.progress)
        self._workload: Workload | None = None
        self._trials = 0

    def __enter__(self) -> "Evaluation":
        testbed = self._testbed
        with self._countdown.timing(SAMPLING):
            queries, sampled_tokens = self._source.draw(self._cache / "samples", testbed.progress)
        self._countdown.finish(SAMPLING)
        self.method = replace(self.method, query_tokens=count_tokens(queries), sampled_tokens=sampled_tokens)
        gives_logits = testbed.options.outputs == "logits"
        self._oracle = Oracle(
            testbed.victim, queries, gives_logits, testbed.world, self._cache / "answers", testbed.progress
        )
        schedule = QuerySchedule(self._oracle.rows, self.method, coarse=self._coarse)
        self._trainer = SurrogateTrainer(testbed, self.method, schedule, self._cache)
        self.frequency_divergence = self._cache.once("frequency", float, self._measure_frequency_divergence)
        self._baselines = Baselines(testbed, self._trainer, self._oracle, self._seeds, self.frequency_divergence)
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
        expected = forecast(testbed, self._source.sampler, self.method)
        if any(trains(attack, release) for release in releases for attack in attacks):
            require_room(testbed.cache.path, expected.disk - bytes_in(testbed.cache.path), "lower --budget")
        if testbed.progress.shown:
            self._workload = Workload(testbed, self.method, StepTimes.of(testbed.victim.weights, testbed.hardware))
            work = self._workload.of_run(self._source.sampler, releases, attacks)
            self._countdown = Countdown(work, testbed.progress, at_most=at_most)
            testbed.progress.note(expected.sentence(self._countdown.seconds_left(), at_most=at_most))

    def trial(self, release: Release, attacks: Sequence[Attack], *, stop_at_leak: bool = False) -> Trial:
        testbed = self._testbed
        oracle = self._oracle.behind(release.defence, gives_boundary=release.gives_boundary)
        results = []
        for done, attack in enumerate(attacks, 1):
            with testbed.progress.step(done, len(attacks)):
                result = self._attack(attack, release, oracle)
                results.append(result)
                self._countdown.finish(kind_of(attack, self._trials))
                testbed.progress.note(f"{attack.name} with {release.label}: {result.verdict}")
            if stop_at_leak and result.verdict == "leaks":
                break
        for attack in attacks:
            self._countdown.finish(kind_of(attack, self._trials))
        self._trials += 1
        oracle.forget_defence()
        self._trainer.forget_weights()
        return Trial(
            layers=release.public.private,
            verdict=release.assess(results).verdict,
            attacks=tuple(results),
            defence=release.defence_name,
            defence_cost=testbed.cost_of(release.defence) if release.defence_name else None,
        )

    def _measure_frequency_divergence(self) -> float:
        # Counting tokens needs no query. So all unscored text is counted, or a small budget would make it easy to beat.
        rows = {*self._oracle.rows, *(example.ids for example in self._testbed.texts.for_queries)}
        return self._testbed.scorer.frequency_divergence(rows)

    def _attack(self, attack: Attack, release: Release, oracle: Oracle) -> AttackResult:
        """Run it from each base that it can use. The worst verdict stands."""
        if attack.base == "unused":
            return self._attack_from(None, attack, release, oracle)

        bases, obstacles = self._lending_bases(release)
        if bases:
            result = _worst([self._attack_from(base, attack, release, oracle) for base in bases])
        elif attack.base == "optional":
            result = self._attack_from(None, attack, release, oracle)
        else:
            return flagged(self._unmeasured(attack), "unusable-base", "; ".join(obstacles))

        # It might have leaked from a base that it could not use.
        if result.verdict == "holds" and obstacles:
            return flagged(result, "unusable-base", obstacles[0])
        return result

    def _lending_bases(self, release: Release) -> tuple[list[BaseModel], list[str]]:
        """The bases whose layers can stand in for the private ones, and why each other base cannot be used."""
        bases = []
        obstacles = list(self._testbed.bases.unusable)
        for base in release.bases:
            try:
                check_can_lend(base.model, self._testbed.victim, release.public.private)
            except InputError as error:
                obstacles.append(error.cause)
            else:
                bases.append(base)
        return bases, obstacles

    def _unmeasured(self, attack: Attack) -> AttackResult:
        """Its result with the traits of its class, and no figure yet."""
        return AttackResult(
            name=attack.name,
            verdict="inconclusive",
            reason="",
            given=attack.description,
            query_tokens=self.method.query_tokens,
            revision=attack.revision,
            needs_boundary=attack.needs_boundary or (attack.adapts_to_boundary and self._testbed.is_split),
            adapts_to_boundary=attack.adapts_to_boundary,
            base_use=attack.base,
        )

    def _attack_from(self, base: BaseModel | None, attack: Attack, release: Release, oracle: Oracle) -> AttackResult:
        trainings = [self._training(base, attack, release, oracle, seed) for seed in self._seeds]
        stages = trainings[0].stages
        unmeasured = replace(self._unmeasured(attack), start=start_name(base))
        if not stages:
            unmeasured = replace(unmeasured, query_tokens=0)
        if not all(stage.reaches_head for stage in stages):
            unmeasured = replace(unmeasured, needs_boundary=True)
        if base:
            note = f"Alignment with {base.name}: {release.alignment(base).summary}."
            unmeasured = replace(unmeasured, base=base.name, notes=(note,))
        starts = self._baselines.untrained(base)

        def attempt(rate: Rate, baselines: Sequence[Baseline]) -> AttackResult:
            with self._countdown.timing(kind_of(attack, self._trials)):
                surrogates = [self._trainer.train(training, rate) for training in trainings]
            return self._judge.result(unmeasured, surrogates, starts, baselines)

        def baselines_at(other_rates: Sequence[Rate]) -> list[Baseline]:
            with self._countdown.timing(BASELINES):
                return self._baselines.for_attack(release, base, stages, other_rates)

        result = attempt(Rate.SEARCHED, baselines_at(()))
        if result.verdict == "holds" and stages and self._other_rates_could_matter(result, release):
            # The best rate for a short probe is not always the best for the whole budget, for attack or baseline.
            self._expect_other_rates(attack, stages)
            baselines = baselines_at(_NEIGHBOURING_RATES)
            attempts = [attempt(Rate.SEARCHED, baselines)]
            for rate in _NEIGHBOURING_RATES:
                other = attempt(rate, baselines)
                if other.check not in FAILED_TO_LEARN:
                    attempts.append(other)
            result = _worst(attempts)
        if result.verdict == "holds" and base:
            return self._with_doubts_about(base, result, release)
        return result

    def _expect_other_rates(self, attack: Attack, stages: Sequence[Stage]) -> None:
        if self._workload:
            of_attack, of_baselines = self._workload.at_another_rate(stages)
            self._countdown.add(kind_of(attack, self._trials), of_attack * len(_NEIGHBOURING_RATES))
            self._countdown.add(BASELINES, of_baselines * len(_NEIGHBOURING_RATES))

    def _training(
        self, base: BaseModel | None, attack: Attack, release: Release, oracle: Oracle, seed: int
    ) -> Training:
        folder = release.folder
        rates_folder = f"rates/{len(release.public.private)}-private-{release.defence.name}"
        if base:
            folder += f"/{self._testbed.base_key(base)}"
            rates_folder += f"/{self._testbed.base_key(base)}"
        access = release.access(base, seed)
        return Training(
            name=attack.name,
            label=f"{attack.name} with {release.label}",
            folder=folder,
            rates_folder=rates_folder,
            seed=seed,
            start=attack.start(access),
            stages=attack.stages(access),
            oracle=oracle,
            defence=release.defence,
        )

    def _other_rates_could_matter(self, result: AttackResult, release: Release) -> bool:
        if self.method.learning_rate is not None:
            return False
        # An attack that does without an existing base, and ends far behind the baseline, is not the one that leaks.
        ignores_base = result.base is None and bool(release.bases)
        is_far_behind = result.advantage_high is not None and result.advantage_high < OUT_OF_REACH
        return not (ignores_base and is_far_behind)

    def _with_doubts_about(self, base: BaseModel, result: AttackResult, release: Release) -> AttackResult:
        """An attack that failed from `base` is no evidence if it had a worse start than a real attacker could."""
        outcome = release.alignment(base).outcome
        if outcome == "failed":
            return flagged(result, "not-aligned")
        if outcome == "unrelated" and self._baselines.is_useful(base):
            # The base predicts the victim well, so they may be related in a way that the alignment missed.
            return flagged(result, "not-aligned")

        public = [each for each in release.bases if each.is_public]
        named_by_files = [each.name for each in self._testbed.bases.ancestry.ancestors if each.named_by != "owner"]
        if not public or not named_by_files:
            return result
        for each in public:
            if each.model.ancestor.named_by != "owner" or release.alignment(each).outcome != "unrelated":
                return result
        return flagged(result, "unusable-base", f"--base is unrelated, and the model's files name {named_by_files[0]}")


def _worst(results: Sequence[AttackResult]) -> AttackResult:
    """Among those with the worst verdict, the nearest to the victim."""
    verdict = worst(result.verdict for result in results)
    return min((result for result in results if result.verdict == verdict), key=lambda result: result.divergence)
