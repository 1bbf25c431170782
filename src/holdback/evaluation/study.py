"""Putting the copiers to sets of private layers. All sets share the victim's answers and the baselines."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from holdback.attacks.from_answers import fresh_baseline, relative_baseline
from holdback.attacks.interface import Approach, Copier, Given, PublicWeights
from holdback.attacks.relatives import NoRelative, Relative
from holdback.errors import InputError
from holdback.evaluation.appraisal import Appraiser
from holdback.evaluation.replicas import Workshop
from holdback.model.opening import Model, check_can_lend
from holdback.results.common import worst
from holdback.results.copying import CopierResult, Trial
from holdback.results.layers import layer_ranges, name_layers
from holdback.settings.verify import AttackSettings


@dataclass(frozen=True)
class Study:
    victim: Model
    relative: Relative | NoRelative
    settings: AttackSettings
    copiers: list[Copier]
    workshop: Workshop
    appraiser: Appraiser

    def trial(self, published: PublicWeights, *, stop_at_leak: bool = False) -> Trial:
        results = []
        for copier in self.copiers:
            results.append(result := self._run(copier, published))
            self.workshop.progress.note(f"{_label(copier, published)}: {result.verdict}")
            if stop_at_leak and result.verdict == "leaks":
                break
        self.workshop.oracle.forget_boundaries()
        return Trial(layers=published.private, verdict=worst(r.verdict for r in results), copiers=tuple(results))

    def _run(self, copier: Copier, published: PublicWeights) -> CopierResult:
        workshop = self.workshop
        blank = CopierResult(
            name=copier.name,
            verdict="inconclusive",
            reason=self._obstacle(copier, published),
            given=copier.given,
            query_tokens=workshop.method.query_tokens,
        )
        if blank.reason:
            return blank
        relative = self.relative if copier.from_relative and isinstance(self.relative, Relative) else None
        start = relative.start_name if relative else "a fresh model"
        baselines = workshop.replicas(
            f"baseline/{'relative' if relative else 'fresh'}", f"Baseline from {start}", self._baseline(relative)
        )
        given = Given(
            published,
            workshop.oracle.answers,
            workshop.oracle.boundary(published.private) if copier.sees_boundary else None,
            relative.model.weights if relative else None,
        )
        approach = functools.partial(copier.approach, given)

        def attempt(nudge: int) -> CopierResult:
            name, flops = f"{_folder(published)}/{copier.name}", approach(0).flops_per_token
            replicas = workshop.replicas(name, _label(copier, published), approach, nudge)
            result = self.appraiser.appraise(replace(blank, start=start), replicas, baselines, flops)
            if self.settings.benchmarks:
                return self.appraiser.with_benchmarks(result, workshop.finisher.victim_scores(), replicas, baselines)
            return result

        result = attempt(0)
        if result.verdict != "holds" or workshop.method.learning_rate:
            return result
        # The best rate for a short probe is not always the best for the whole budget.
        return min([result, attempt(-1), attempt(1)], key=lambda each: each.divergence)

    def _baseline(self, relative: Relative | None) -> Callable[[int], Approach]:
        answers = self.workshop.oracle.answers
        if relative:
            return lambda _seed: relative_baseline(relative.start, answers)
        return functools.partial(fresh_baseline, self.victim.architecture, answers)

    def _obstacle(self, copier: Copier, published: PublicWeights) -> str:
        if not copier.from_relative:
            return ""
        if isinstance(self.relative, NoRelative):
            return f"it could not be run: {self.relative.reason}"
        try:
            check_can_lend(self.relative.model, self.victim, published.private)
        except InputError as error:
            return f"it could not be run: {error.cause}"
        return ""


def _label(copier: Copier, published: PublicWeights) -> str:
    return f"{copier.name} with {name_layers(published.private) if published.has_shell else 'everything'} private"


def _folder(published: PublicWeights) -> str:
    if not published.has_shell:
        return "private-everything"
    ranges = layer_ranges(published.private)
    # A file name holds 255 bytes.
    return f"private-{ranges}" if len(ranges) < 200 else f"private-mask-{sum(1 << i for i in published.private):x}"
