"""A sweep, in words and charts."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from holdback.reporting.copier_words import (
    CAVEAT,
    advantage_with_interval,
    arr_table,
    data_lines,
    describe_method,
    strongest,
)
from holdback.reporting.formats import counted, number, percent
from holdback.reporting.report import INK, Chart, Report, Table
from holdback.reporting.verify_charts import style_of
from holdback.results.copying import CopierResult
from holdback.results.layers import layer_ranges, name_layers
from holdback.results.sweep import SweepResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def report_sweep(result: SweepResult) -> Report:
    verdicts = [trial.verdict for trial in result.sets]
    names = ", ".join(copier.name for copier in result.sets[0].copiers)
    labelled = [(f"{c.name}, {name_layers(trial.layers)}", c) for trial in result.sets for c in trial.copiers]
    return Report(
        title="Sweep",
        subject=result.model.name,
        tone="neutral" if "holds" in verdicts else "unsure" if "inconclusive" in verdicts else "bad",
        headline=f"Of {counted(len(verdicts), 'set')} of private layers against {names} at "
        f"{result.method.query_tokens:,} query tokens: holds {verdicts.count('holds')}, "
        f"leaks {verdicts.count('leaks')}, inconclusive {verdicts.count('inconclusive')}.",
        details=_extremes(result),
        caveat=CAVEAT,
        model=result.model,
        summary_tables=[_set_table(result), _correlation_table(result), *arr_table(labelled)],
        charts=_charts(result),
        tried=describe_method(result, result.settings),
        data=data_lines(result),
    )


def _extremes(result: SweepResult) -> list[str]:
    ranked = sorted(
        (advantage, trial.layers)
        for trial in result.sets
        if (advantage := strongest(trial.copiers).advantage) is not None
    )
    if len(ranked) < 2:
        return []
    (least, best), (most, worst) = ranked[0], ranked[-1]
    return [
        f"Keeping {name_layers(best)} private gave away least (an advantage of {percent(least)}), "
        f"and {name_layers(worst)} most ({percent(most)})."
    ]


def _set_table(result: SweepResult) -> Table:
    return Table(
        title="The sets",
        header=("Private", "RS", "Copier", "Verdict", "Recovery", "Advantage"),
        rows=[
            (name_layers(t.layers), number(t.score), c.name, c.verdict, percent(c.recovery), advantage_with_interval(c))
            for t in result.sets
            for c in t.copiers
        ],
        note=f"RS is the loss with those layers random; the victim's is {number(result.victim_loss)}.",
    )


def _correlation_table(result: SweepResult) -> Table:
    return Table(
        title="Does the resilience score predict recovery?",
        header=("Copier", "Measure", "Sets", "Spearman", "Pearson"),
        rows=[(c.copier, c.measure, str(c.sets), number(c.spearman), number(c.pearson)) for c in result.correlations],
        note="Near −1, a higher score means a worse copy, as EX-Priv assumes. It takes three sets or more.",
    )


def _charts(result: SweepResult) -> list[Chart]:
    epsilon, caption = result.settings.epsilon, "What publishing the other layers gave away."
    advantage = functools.partial(_by_set, result, "Advantage (%)", lambda c: c.advantage, ("ε", epsilon))
    charts = [Chart("Advantage by private layers", caption, advantage)]
    if any(copier.benchmarks for trial in result.sets for copier in trial.copiers):
        delta = functools.partial(
            _by_set,
            result,
            "ΔARR (points)",
            lambda c: c.benchmarks.delta_arr if c.benchmarks else None,
            ("Fully private", 0),
        )
        charts.append(Chart("ΔARR by private layers", "A rise marks the paper's transition layer.", delta))
    scatter = functools.partial(_against_score, result)
    return [*charts, Chart("Recovery against the resilience score", "Each point is labelled with its layers.", scatter)]


def _by_set(
    result: SweepResult, label: str, read: Callable[[CopierResult], float | None], line: tuple[str, float], axes: "Axes"
) -> None:
    for index, first in enumerate(result.sets[0].copiers):
        values = [read(trial.copiers[index]) for trial in result.sets]
        axes.plot([float("nan") if value is None else 100 * value for value in values], **style_of(first.name))
    axes.axhline(100 * line[1], color=INK, linestyle="--", linewidth=1, label=line[0])
    shown = range(0, len(result.sets), 1 + len(result.sets) // 9)
    axes.set_xticks(shown, [layer_ranges(result.sets[index].layers)[:12] for index in shown])
    axes.set(xlabel="Private layers", ylabel=label)


def _against_score(result: SweepResult, axes: "Axes") -> None:
    for index, first in enumerate(result.sets[0].copiers):
        points = [(t.score, 100 * r, t.layers) for t in result.sets if (r := t.copiers[index].recovery) is not None]
        axes.plot([p[0] for p in points], [p[1] for p in points], linestyle="none", **style_of(first.name))
        for score, recovery, layers in points:
            axes.annotate(layer_ranges(layers)[:12], (score, recovery), (4, 3), textcoords="offset points", fontsize=8)
    axes.margins(0.08)
    axes.set(xlabel="Resilience score (nats per token)", ylabel="Recovery (%)")
