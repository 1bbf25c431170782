"""The spectrum of the outputs, and what each defence costs and leaves."""

from typing import TYPE_CHECKING

from holdback.reporting.report import AMBER, BLUE, GREEN, MUTED, RED, Chart
from holdback.results.model_audit import Defence, DefenceTrial
from holdback.results.recovery import LEAK_ERROR, Span

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LOOKS: dict[Defence, tuple[str, str]] = {"noise": (BLUE, "o"), "rounding": (AMBER, "s"), "top-k": (GREEN, "^")}


def spectrum_chart(span: Span) -> Chart:
    def draw(axes: "Axes") -> None:
        axes.semilogy(range(1, len(span.spectrum) + 1), span.spectrum, color=BLUE, label="Singular values")
        if span.effective_rank:
            axes.axvline(span.effective_rank + 0.5, color=RED, linestyle=":", label=f"Rank {span.effective_rank:,}")
        axes.set(xlabel="Index", ylabel="Singular value")

    caption = f"Of {span.rows:,} output vectors on {span.columns:,} tokens, centred. A drop marks the layer's rank."
    return Chart("The spectrum of the outputs", caption, draw)


def defence_charts(trials: tuple[DefenceTrial, ...], budget: int) -> list[Chart]:
    return [
        Chart(
            "What leaks against what users lose",
            "The error of a copier who asks each prompt once. Top-k, from which no layer is fitted, is drawn at 1.",
            lambda axes: _draw_errors(axes, trials),
        ),
        Chart(
            "What a patient copier needs",
            "The requests with which the layer leaked: by averaging repeats under noise, by more prompts under "
            "rounding, and through logit_bias under top-k.",
            lambda axes: _draw_requests(axes, trials, budget),
        ),
    ]


def _draw_errors(axes: "Axes", trials: tuple[DefenceTrial, ...]) -> None:
    _draw(axes, [(trial, 1.0 if (e := trial.attempts[0].linear_error) is None else e) for trial in trials])
    axes.axhline(LEAK_ERROR, color=MUTED, linestyle="--", label="Leaks below this")
    axes.set_ylabel("Relative error of the layer")


def _draw_requests(axes: "Axes", trials: tuple[DefenceTrial, ...], budget: int) -> None:
    _draw(axes, [(trial, trial.leaking_requests) for trial in trials if trial.leaking_requests])
    axes.axhline(budget, color=MUTED, linestyle="--", label="The outsider's budget")
    axes.set_ylabel("Requests")


def _draw(axes: "Axes", points: list[tuple[DefenceTrial, float]]) -> None:
    for defence, (colour, marker) in _LOOKS.items():
        own = [(trial, value) for trial, value in points if trial.defence == defence and trial.divergence > 0]
        axes.plot([t.divergence for t, _ in own], [v for _, v in own], color=colour, marker=marker, label=defence)
        for trial, value in own:
            spot, offset = (trial.divergence, value), (0, -12 if defence == "noise" else 6)
            axes.annotate(
                f"{trial.setting:g}", spot, offset, textcoords="offset points", ha="center", color=colour, size=8
            )
    axes.set(xscale="log", yscale="log", xlabel="KL divergence (nats per token)")
    axes.margins(y=0.12)
