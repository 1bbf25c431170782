"""Each attack's progress against what it spent."""

from collections.abc import Callable

from holdback.results.chart import Chart, ReferenceLine, Series
from holdback.results.copying import COPIED, CurvePoint
from holdback.results.verify import VerifyResult

Measure = Callable[[CurvePoint], float | None]


def verify_charts(result: VerifyResult) -> list[Chart]:
    def against_queries(title: str, caption: str, y_label: str, y: Measure, *lines: ReferenceLine) -> Chart:
        series = _curves(result, lambda point: point.query_tokens, y)
        return Chart(
            title=title,
            caption=caption,
            x_label="Query tokens",
            y_label=y_label,
            series=series,
            marks=lines,
            percent=True,
        )

    copied = ReferenceLine(label="90%", at=COPIED, axis="y")
    epsilon = ReferenceLine(label="ε", at=result.settings.epsilon, axis="y")
    baselines = (
        Series(
            label="Nothing published",
            x=tuple(point.query_tokens for point in curve),
            y=tuple(point.baseline_loss for point in curve),
            style="dashed",
            look=len(result.copiers),
        )
        for curve in {attack.start: attack.curve for attack in result.copiers if attack.curve}.values()
    )
    return [
        against_queries(
            "Recovery against queries",
            "Each point is the best surrogate so far.",
            "Recovery",
            lambda p: p.recovery,
            copied,
        ),
        Chart(
            title="Recovery against arithmetic",
            caption="Training alone, without the search for a learning rate.",
            x_label="FLOPs",
            y_label="Recovery",
            series=_curves(result, lambda point: point.flops or None, lambda point: point.recovery),
            marks=(copied,),
            log_x=True,
            percent=True,
        ),
        against_queries(
            "Advantage",
            "What publishing the layers gave away. Values below −100% are cut off.",
            "Advantage",
            lambda point: point.advantage,
            epsilon,
        ),
        Chart(
            title="Loss",
            caption="On text that no attack saw.",
            x_label="Query tokens",
            y_label="Loss (nats per token)",
            series=(*_curves(result, lambda point: point.query_tokens, lambda point: point.loss), *baselines),
            marks=(ReferenceLine(label="The victim", at=result.victim_loss, axis="y"),),
        ),
        against_queries(
            "Agreement",
            "How often a surrogate's likeliest next token is the victim's.",
            "Top-1 agreement",
            lambda point: point.agreement,
        ),
    ]


def _curves(result: VerifyResult, x: Measure, y: Measure) -> tuple[Series, ...]:
    return tuple(
        Series(label=attack.name, x=tuple(at for at, _ in points), y=tuple(value for _, value in points), look=look)
        for look, attack in enumerate(result.copiers)
        if (points := [(at, y(point)) for point in attack.curve if (at := x(point)) is not None])
    )
