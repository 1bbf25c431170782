"""A sweep, in words and charts."""

from collections.abc import Callable
from typing import Literal

from holdback.core.report import Chart, ReferenceLine, Report, Series, Table
from holdback.core.words import counted, layer_ranges, name_layers, number, percent
from holdback.decide.attack_results import AttackResult
from holdback.decide.policy import trial_verdict
from holdback.decide.verify.report import (
    CAVEAT,
    advantage_with_interval,
    arr_table,
    data_lines,
    describe_cost,
    describe_method,
    recovery,
    strongest,
)
from holdback.decide.verify.result import SweepResult, SweepTrial


def report_sweep(result: SweepResult) -> Report:
    verdicts = [trial_verdict(result, trial) for trial in result.sets]
    names = ", ".join(attack.name for attack in result.sets[0].attacks)
    labelled = [(f"{c.name}, {_name(trial)}", c) for trial in result.sets for c in trial.attacks]
    return Report(
        title="Sweep",
        subject=result.model.name,
        tone="neutral" if "holds" in verdicts else "unsure" if "inconclusive" in verdicts else "bad",
        headline=f"Of {counted(len(verdicts), 'set')} of private layers against {names} at "
        f"{result.method.query_tokens:,} query tokens: holds {verdicts.count('holds')}, "
        f"leaks {verdicts.count('leaks')}, inconclusive {verdicts.count('inconclusive')}.",
        details=[*_extremes(result), *_costs(result)],
        caveat=CAVEAT,
        model=result.model,
        summary_tables=[_set_table(result), _correlation_table(result), *arr_table(labelled)],
        charts=_charts(result),
        tried=describe_method(result),
        data=data_lines(result),
    )


def _name(trial: SweepTrial) -> str:
    return f"{name_layers(trial.layers)} ({trial.scheme})" if trial.scheme else name_layers(trial.layers)


def _costs(result: SweepResult) -> list[str]:
    """The dearest, where a defence was applied to several sets."""
    costs = [(trial.defence, trial.defence_cost) for trial in result.sets if trial.defence and trial.defence_cost]
    return [describe_cost(*max(costs, key=lambda pair: pair[1].divergence))] if costs else []


def _extremes(result: SweepResult) -> list[str]:
    ranked = sorted(
        (advantage, _name(trial))
        for trial in result.sets
        if (advantage := strongest(trial.attacks).advantage) is not None
    )
    if len(ranked) < 2:
        return []
    (least, best), (most, worst) = ranked[0], ranked[-1]
    return [
        f"The private set that gave away least is {best}, with an advantage of {percent(least)}, "
        f"and the most {worst}, with {percent(most)}."
    ]


def _set_table(result: SweepResult) -> Table:
    return Table(
        title="The sets",
        header=("Private", "RS", "Attack", "Verdict", "Recovery", "Of the loss", "Advantage"),
        rows=[
            (
                _name(t),
                number(t.score),
                c.name,
                c.verdict,
                recovery(c),
                percent(c.loss_recovery),
                advantage_with_interval(c),
            )
            for t in result.sets
            for c in t.attacks
        ],
        note=f"RS is the loss with those layers random; the victim's is {number(result.victim_loss)}. "
        "Recovery and advantage are by KL divergence; Of the loss is the share of the victim's gain in held-out loss. "
        "A set holds only if every attack that `verify` runs was run and failed.",
    )


def _correlation_table(result: SweepResult) -> Table:
    return Table(
        title="Does the resilience score predict recovery?",
        header=("Attack", "Measure", "Sets", "Spearman", "Pearson"),
        rows=[(c.attack, c.measure, str(c.sets), number(c.spearman), number(c.pearson)) for c in result.correlations],
        note="Near −1, a higher score means a worse copy, as EX-Priv assumes. It takes three sets or more.",
    )


def _charts(result: SweepResult) -> list[Chart]:
    def by_set(title: str, caption: str, read: Callable[[AttackResult], float | None], line: ReferenceLine) -> Chart:
        x = tuple(range(len(result.sets)))
        style: Literal["points", "marked"] = "points" if result.settings.baselines else "marked"
        return Chart(
            title=f"{title} by private layers",
            caption=caption,
            x_label="Private layers",
            y_label=title,
            series=tuple(Series(label=each[0].name, x=x, y=tuple(map(read, each)), style=style) for each in by_attack),
            marks=(line,),
            categories=labels,
            percent=True,
        )

    by_attack = list(zip(*(trial.attacks for trial in result.sets), strict=True))
    labels, scores = (
        tuple(t.scheme or layer_ranges(t.layers)[:12] for t in result.sets),
        tuple(t.score for t in result.sets),
    )
    # A set with and without noise has one score, and two labels there would overlap.
    once = tuple(label * (scores.index(scores[at]) == at) for at, label in enumerate(labels))
    return [
        by_set(
            "Advantage",
            "What publishing the other layers gave away.",
            lambda attack: attack.advantage,
            ReferenceLine(label="ε", at=result.settings.epsilon, axis="y"),
        ),
        by_set(
            "ΔARR",
            "A rise marks the paper's transition layer.",
            lambda attack: attack.benchmarks.delta_arr if attack.benchmarks else None,
            ReferenceLine(label="Fully private", at=0, axis="y"),
        ),
        Chart(
            title="Recovery against the resilience score",
            caption="Each point is labelled with its layers.",
            x_label="Resilience score (nats per token)",
            y_label="Recovery",
            series=tuple(
                Series(
                    label=each[0].name, x=scores, y=tuple(a.recovery for a in each), style="points", point_labels=once
                )
                for each in by_attack
            ),
            percent=True,
        ),
    ]
