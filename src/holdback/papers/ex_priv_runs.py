"""One model's finished runs, arranged for EX-Priv's claims and figures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from holdback.results.attacks import AttackResult
from holdback.results.common import ModelSummary
from holdback.results.plan import PlanResult
from holdback.results.sweep import SweepResult
from holdback.stats import correlations

Layers = tuple[int, ...]
Measure = Callable[[AttackResult], float | None]
PAPERS_ATTACK = "finetune"


@dataclass(frozen=True)
class ModelRuns:
    name: str
    models: tuple[ModelSummary, ...]
    plan: PlanResult | None
    outcomes: dict[str, dict[Layers, AttackResult]]
    """By attack and private layers."""
    scores: dict[Layers, float]
    """The resilience scores."""

    @classmethod
    def of(cls, name: str, results: Sequence[PlanResult | SweepResult]) -> "ModelRuns":
        trials = [trial for result in results if isinstance(result, SweepResult) for trial in result.sets]
        outcomes: dict[str, dict[Layers, AttackResult]] = {}
        for trial in trials:
            for attack in trial.copiers:
                if attack.advantage is not None:
                    outcomes.setdefault(attack.name, {})[trial.layers] = attack
        plan = next((result for result in results if isinstance(result, PlanResult)), None)
        return cls(name, tuple(r.model for r in results), plan, outcomes, {t.layers: t.score for t in trials})

    def finetune(self, layers: Layers | None) -> AttackResult | None:
        return self.outcomes.get(PAPERS_ATTACK, {}).get(layers or ())

    @property
    def chosen(self) -> AttackResult | None:
        """The paper's attack against the layers that the plan picked."""
        return self.finetune(self.plan.private_layers if self.plan else None)

    def single_layers(self, attack: str = PAPERS_ATTACK) -> dict[int, AttackResult]:
        return {layers[0]: each for layers, each in sorted(self.outcomes.get(attack, {}).items()) if len(layers) == 1}

    def prefixes(self, attack: str) -> dict[Layers, AttackResult]:
        return {layers: each for layers, each in sorted(self.outcomes.get(attack, {}).items()) if layers[0] == 0}

    @property
    def short_fits(self) -> dict[Layers, float]:
        """The divergence that the boundary attack leaves after a sixteenth of its budget. Like RS, high is safe."""
        return {layers: each.curve[1].divergence for layers, each in self.outcomes.get("boundary", {}).items()}

    def correlate(
        self, predictor: dict[Layers, float], attack: str, measure: Measure, *, single_layers: bool = False
    ) -> tuple[float, float] | None:
        return correlations(
            [
                (predictor[layers], value)
                for layers, each in self.outcomes.get(attack, {}).items()
                if layers in predictor and (len(layers) == 1 or not single_layers)
                if (value := measure(each)) is not None
            ]
        )


def recovery(attack: AttackResult) -> float | None:
    return attack.recovery


def arr(attack: AttackResult) -> float | None:
    return attack.benchmarks.arr if attack.benchmarks else None


def delta_arr(attack: AttackResult) -> float | None:
    return attack.benchmarks.delta_arr if attack.benchmarks else None
