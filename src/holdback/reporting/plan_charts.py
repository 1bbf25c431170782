"""The score curve."""

from typing import TYPE_CHECKING

from holdback.reporting.report import AMBER, BLUE, GREEN, MUTED, RED, Chart
from holdback.results.plan import PlanResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plan_charts(result: PlanResult) -> list[Chart]:
    caption = "The loss when layers are drawn at random. The smallest prefix at or above the threshold is chosen."
    if not result.settings.curve:
        caption += " Only the prefixes that the choice needed were scored; --curve scores them all."
    return [Chart("Resilience score", caption, lambda axes: _draw(axes, result))]


def _draw(axes: "Axes", result: PlanResult) -> None:
    series = [("Layers 0 to n random", BLUE, "o", [score for score in result.scores if score.is_prefix])]
    if result.settings.curve:
        series.append(("Layer n alone random", AMBER, "s", [s for s in result.scores if len(s.layers) == 1]))
    for label, colour, marker, scores in series:
        axes.errorbar(
            [score.layers[-1] for score in scores],
            [score.mean for score in scores],
            [score.stderr or 0 for score in scores],
            label=label,
            color=colour,
            marker=marker,
            markersize=4,
            capsize=2,
        )
    axes.axhline(result.full_score, color=MUTED, linestyle=":", label="Fresh model")
    axes.axhline(result.threshold, color=RED, linestyle="--", label="Threshold")
    axes.axhline(result.victim_loss, color=GREEN, linewidth=1, label="The model itself")
    for score in result.scores:
        if score.layers == result.private_layers:
            axes.plot(score.layers[-1], score.mean, "o", color=BLUE, markersize=13, fillstyle="none", label="Chosen")
    margin = 0.04 * result.model.depth + 0.2
    axes.set(xlabel="Layer n", ylabel="Loss (nats per token)", xlim=(-margin, result.model.depth - 1 + margin))
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.locator_params(axis="x", integer=True)
