"""The spectrum of the outputs, and what each defence costs and leaves."""

from collections.abc import Sequence
from typing import get_args

from holdback.results.chart import Chart, ReferenceLine, Series
from holdback.results.model_audit import DefenceTrial, OutputDefence
from holdback.results.recovery import LEAK_ERROR, Span


def spectrum_chart(span: Span) -> Chart:
    rank = span.effective_rank
    return Chart(
        title="The spectrum of the outputs",
        caption=f"Of {span.rows:,} output vectors on {span.columns:,} tokens, centred. A drop marks the layer's rank.",
        x_label="Index",
        y_label="Singular value",
        series=(
            Series(label="Singular values", x=tuple(range(1, len(span.spectrum) + 1)), y=span.spectrum, style="line"),
        ),
        marks=(ReferenceLine(label=f"Rank {rank:,}", at=rank + 0.5),) if rank else (),
        log_y=True,
    )


def defence_charts(trials: tuple[DefenceTrial, ...], budget: int) -> list[Chart]:
    return [
        _against_divergence(
            "What leaks against what users lose",
            "The error of an attack that asks each prompt once. Top-k, from which no layer is fitted, is drawn at 1.",
            "Relative error of the layer",
            [(trial, 1.0 if (error := trial.attempts[0].linear_error) is None else error) for trial in trials],
            ReferenceLine(label="Leaks below this", at=LEAK_ERROR, axis="y"),
        ),
        _against_divergence(
            "What a patient attacker needs",
            "The requests with which the layer leaked: by averaging repeats under noise, by more prompts under "
            "rounding, and through logit_bias under top-k.",
            "Requests",
            [(trial, trial.leaking_requests) for trial in trials if trial.leaking_requests],
            ReferenceLine(label="The outsider's budget", at=budget, axis="y"),
        ),
    ]


def _against_divergence(
    title: str, caption: str, y_label: str, points: Sequence[tuple[DefenceTrial, float]], limit: ReferenceLine
) -> Chart:
    series = []
    for defence in get_args(OutputDefence):
        own = [(trial, value) for trial, value in points if trial.defence == defence and trial.divergence > 0]
        x, labels = tuple(trial.divergence for trial, _ in own), tuple(f"{trial.setting:g}" for trial, _ in own)
        series.append(Series(label=defence, x=x, y=tuple(value for _, value in own), point_labels=labels))
    return Chart(
        title=title,
        caption=caption,
        x_label="KL divergence (nats per token)",
        y_label=y_label,
        series=tuple(series),
        marks=(limit,),
        log_x=True,
        log_y=True,
    )
