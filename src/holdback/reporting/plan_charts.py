"""The score curve."""

from collections.abc import Sequence

from holdback.results.chart import Chart, ReferenceLine, Series
from holdback.results.plan import PlanResult, Score


def plan_charts(result: PlanResult) -> list[Chart]:
    caption = "The loss when layers are drawn at random. The smallest prefix at or above the threshold is chosen."
    series = [_series("Layers 0 to n random", [score for score in result.scores if score.is_prefix])]
    if result.settings.curve:
        series.append(_series("Layer n alone random", [score for score in result.scores if len(score.layers) == 1]))
    else:
        caption += " Only the prefixes that the choice needed were scored; --curve scores them all."
    lines = {"Threshold": result.threshold, "Fresh model": result.full_score, "The model itself": result.victim_loss}
    return [
        Chart(
            title="Resilience score",
            caption=caption,
            x_label="Layer n",
            y_label="Loss (nats per token)",
            series=tuple(series),
            marks=tuple(ReferenceLine(label=label, at=at, axis="y") for label, at in lines.items()),
        )
    ]


def _series(label: str, scores: Sequence[Score]) -> Series:
    return Series(
        label=label,
        x=tuple(score.layers[-1] for score in scores),
        y=tuple(score.mean for score in scores),
        errors=tuple(score.stderr or 0 for score in scores),
    )
