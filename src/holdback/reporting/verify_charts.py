"""Each copier's progress against what it spent."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from holdback.reporting.report import COLOURS, INK, MUTED, Chart
from holdback.results.copying import COPIED, CurvePoint
from holdback.results.verify import VerifyResult
from holdback.settings.verify import COPIERS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Reading = Callable[[CurvePoint], float | None]


def style_of(copier: str) -> dict[str, Any]:
    """A copier looks the same in every chart, and can be told apart without colour."""
    index = COPIERS.index(copier) if copier in COPIERS else 0
    return {"label": copier, "color": COLOURS[index], "marker": "oDs^vP"[index], "markersize": 4}


def verify_charts(result: VerifyResult) -> list[Chart]:
    if not any(copier.curve for copier in result.copiers):
        return []
    drawings = [
        ("Recovery against queries", "Each point is the best replica so far.", _recovery),
        ("Recovery against arithmetic", "Training alone, without the search for a learning rate.", _cost),
        ("Advantage", "What publishing the layers gave away. Values below −100% are cut off.", _advantage),
        ("Loss", "On text that no copier saw.", _loss),
        ("Agreement", "How often a replica's likeliest next token is the victim's.", _agreement),
    ]
    return [Chart(title, caption, functools.partial(draw, result)) for title, caption, draw in drawings]


def _recovery(result: VerifyResult, axes: "Axes") -> None:
    _curves(result, axes, "Recovery (%)", lambda point: _percent(point.recovery))
    _recovery_scale(axes)


def _cost(result: VerifyResult, axes: "Axes") -> None:
    for copier in result.copiers:
        if points := [point for point in copier.curve if point.flops and point.recovery is not None]:
            axes.plot([p.flops for p in points], [100 * (p.recovery or 0) for p in points], **style_of(copier.name))
            axes.set_xscale("log")
    axes.set(xlabel="FLOPs", ylabel="Recovery (%)")
    _recovery_scale(axes)


def _advantage(result: VerifyResult, axes: "Axes") -> None:
    _curves(result, axes, "Advantage (%)", lambda point: _percent(point.advantage))
    axes.axhline(100 * result.settings.epsilon, color=INK, linestyle="--", linewidth=1, label="ε")
    axes.set_ylim(max(-100, min(-5, axes.get_ylim()[0])), 102)


def _loss(result: VerifyResult, axes: "Axes") -> None:
    _curves(result, axes, "Loss (nats per token)", lambda point: point.loss)
    for position, curve in enumerate({c.start: c.curve for c in result.copiers if c.curve}.values()):
        spent, losses = [point.query_tokens for point in curve], [point.baseline_loss for point in curve]
        axes.plot(spent, losses, color=MUTED, linestyle=":", label=None if position else "Nothing published")
    axes.axhline(result.victim_loss, color=INK, linestyle="--", linewidth=1, label="The victim")


def _agreement(result: VerifyResult, axes: "Axes") -> None:
    _curves(result, axes, "Top-1 agreement (%)", lambda point: 100 * point.agreement)
    axes.set_ylim(0, 102)


def _curves(result: VerifyResult, axes: "Axes", label: str, read: Reading) -> None:
    for copier in result.copiers:
        if points := [(p.query_tokens, value) for p in copier.curve if (value := read(p)) is not None]:
            axes.plot(*zip(*points, strict=True), **style_of(copier.name))
    axes.set(xlabel="Query tokens", ylabel=label)
    axes.locator_params(axis="x", nbins=5)
    axes.xaxis.set_major_formatter("{x:,.0f}")


def _recovery_scale(axes: "Axes") -> None:
    axes.axhline(100 * COPIED, color=INK, linestyle="--", linewidth=1, label="90%")
    axes.set_ylim(max(-25, min(0, axes.get_ylim()[0])), 102)


def _percent(value: float | None) -> float | None:
    return None if value is None else 100 * value
