"""EX-Priv's figures and tables for one model, and two tables that the paper lacks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from holdback.core.report import Chart, Series
from holdback.core.words import UNKNOWN, layer_ranges, name_layers, number, percent
from holdback.decide.attack_results import AttackResult
from holdback.decide.verify.report import advantage_with_interval, tokens_to_copy
from holdback.papers.ex_priv_claims import PAPERS_ATTACK, Measure, ModelRuns, arr, delta_arr, recovery
from holdback.papers.result import DataTable

_MEASURES: dict[str, Measure] = {"Advantage": lambda attack: attack.advantage, "ΔARR": delta_arr}


def figures_of(runs: ModelRuns) -> Iterator[Chart]:
    def figure(title: str, caption: str, x_label: str, series: Sequence[Series], **more: Any) -> Chart:
        shown = tuple(each for each in series if any(value is not None for value in each.y))
        return Chart(title=f"{runs.name}: {title}", caption=caption, x_label=x_label, y_label="%", series=shown, **more)

    if not (layers := runs.single_layers()):
        return
    first, late = layers[min(layers)], layers[max(layers)]
    baseline = (1 - first.curve[-1].baseline_divergence / first.curve[0].baseline_divergence, _baseline_arr(first))
    bars = [
        _series(label, dict(enumerate([measure(first), measure(late), full])), "bars")
        for label, measure, full in zip(("Recovery", "ARR"), (recovery, arr), baseline, strict=True)
    ]
    names = (name_layers((min(layers),)), name_layers((max(layers),)), "everything")
    yield figure("first, late or all layers private (figure 1)", "Lower is safer.", "Private", bars, categories=names)

    lines = [_series(label, {i: measure(each) for i, each in layers.items()}) for label, measure in _MEASURES.items()]
    yield figure("one layer private (figure 3)", "Zero is as good as full privacy.", "Private layer", lines)

    points = [
        _series(label, {runs.scores[(i,)]: measure(each) for i, each in layers.items()}, "points")
        for label, measure in _MEASURES.items()
    ]
    yield figure("against RS (figure 4)", "One point per private layer.", "Resilience score", points)

    compared = runs.chosen.benchmarks if runs.chosen else None
    if scores := [score for score in (compared.scores if compared else ()) if score.ratio is not None]:
        ratios = {
            "The plan's layers private": [s.ratio for s in scores],
            "Everything": [s.baseline_ratio for s in scores],
        }
        bars = [_series(label, dict(enumerate(values)), "bars") for label, values in ratios.items()]
        names_of_scores = tuple(score.name for score in scores)
        yield figure("by benchmark (figure 5)", "The recovery ratio.", "", bars, categories=names_of_scores)

    choices = runs.plan.choices if runs.plan else ()
    if tried := {c.epsilon: attack for c in choices if (attack := runs.finetune(c.private_layers))}:
        lines = [
            _series(label, {e: measure(each) for e, each in tried.items()}) for label, measure in _MEASURES.items()
        ]
        yield figure("the choice at each ε (figure 6)", "With the layers that the plan picks.", "ε", lines)


def tables_of(runs: ModelRuns) -> Iterator[DataTable]:
    tables = [_set_table(runs), _cost_table(runs), _predictor_table(runs)]
    return (table for table in tables if table.rows)


def _series(label: str, points: Mapping[Any, float | None], style: Any = "marked") -> Series:
    percentages = tuple(None if value is None else 100 * value for value in points.values())
    return Series(label=label, x=tuple(map(float, points)), y=percentages, style=style)


def _baseline_arr(attack: AttackResult) -> float | None:
    return attack.benchmarks.baseline_arr if attack.benchmarks else None


def _set_table(runs: ModelRuns) -> DataTable:
    return DataTable(
        title=f"{runs.name}: the paper's attack against each set (table 1)",
        header=("Private", "RS", "Recovery", "Advantage", "ARR", "Fully private ARR"),
        rows=tuple(
            (
                layer_ranges(layers),
                number(runs.scores[layers]),
                percent(attack.recovery),
                advantage_with_interval(attack),
                percent(arr(attack)),
                percent(_baseline_arr(attack)),
            )
            for layers, attack in runs.outcomes.get(PAPERS_ATTACK, {}).items()
        ),
    )


def _cost_table(runs: ModelRuns) -> DataTable:
    return DataTable(
        title=f"{runs.name}: the cost to copy, by the number of private layers",
        header=("Attack", "Layers", "Recovery", "Advantage", "Tokens to 90%", "FLOPs to 90%"),
        rows=tuple(
            (
                name,
                str(len(layers)),
                percent(attack.recovery),
                advantage_with_interval(attack),
                tokens_to_copy(attack),
                UNKNOWN if attack.flops_to_copy is None else f"{attack.flops_to_copy:.1e}",
            )
            for name in runs.outcomes
            for layers, attack in runs.prefixes(name).items()
        ),
    )


def _predictor_table(runs: ModelRuns) -> DataTable:
    def cell(predictor: dict[tuple[int, ...], float], attack: str) -> str:
        found = runs.correlate(predictor, attack, recovery)
        return " | ".join(map(number, found)) if found else UNKNOWN

    return DataTable(
        title=f"{runs.name}: what predicts each attack's recovery (table 2)",
        header=("Attack", "Sets", "RS", "Short boundary fit"),
        rows=tuple(
            (name, str(len(sets)), cell(runs.scores, name), cell(runs.short_fits, name))
            for name, sets in runs.outcomes.items()
        ),
        note="Spearman | Pearson, over single layers and prefixes. Near -1 is a good predictor.",
    )
