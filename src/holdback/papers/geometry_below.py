"""The geometry paper's sections 7 and 8: what shows of the block below the last layer, and what cannot."""

import numpy as np

from holdback.geometry.dimension import intrinsic_dimension
from holdback.papers import geometry_method as method
from holdback.papers.outcome import Outcome, measured
from holdback.papers.toys import CONTENT, FIBERS, WIDTH, OneLayer, TwoLayers, hidden_parameters
from holdback.results.chart import Chart, Series
from holdback.results.recovery import IntrinsicDimension
from holdback.results.reproduction import Claim, agreement

_DIMENSION_SAMPLES, _FIBER_SAMPLES = 4000, 1000


def bottleneck(one: OneLayer, two: TwoLayers, random: np.random.Generator) -> Outcome:
    plain, bent = (toy.logits(toy.inputs(random, _DIMENSION_SAMPLES)) for toy in (one, two))
    plain_span, span = method.span_of(plain), method.span_of(bent)
    control, found = intrinsic_dimension(plain @ plain_span.basis), intrinsic_dimension(bent @ span.basis)
    fit = method.fit_quadric(bent[: method.SAMPLES], span)
    definite = fit.form is not None and bool(np.linalg.eigvalsh(fit.form)[0] > 0)
    claims = (
        measured("span", "Two layers: the span", "40", span.rank, "d", span.rank == 40),
        measured("design_rank", "Two layers: the design rank", "820", fit.design_rank, "d", fit.design_rank == 820),
        Claim(
            name="definite",
            statement="Two layers: the quadric is positive definite",
            paper="yes",
            measured="yes" if definite else "no",
            agreement=agreement(definite),
        ),
        _dimension("intrinsic", "Two layers", "7 to 8", found, range(CONTENT - 1, CONTENT + 1)),
        _dimension("control", "One layer", "62", control, range(WIDTH - 3, WIDTH)),
    )
    bars = {
        "Span": (plain_span.rank, span.rank),
        "Local PCA": (control.local_pca, found.local_pca),
        "TwoNN": (control.two_nearest, found.two_nearest),
    }
    figure = Chart(
        title="Figure 2, right: span against intrinsic dimension",
        caption=f"The true dimensions are {WIDTH - 1} and {CONTENT}. TwoNN is not in the paper, and reads low.",
        x_label="",
        y_label="Dimensions",
        series=tuple(Series(label=label, x=(0.0, 1.0), y=y, style="bars") for label, y in bars.items()),
        categories=("One layer", "Two layers"),
    )
    return Outcome(claims=claims, figures=(figure,))


def wall(toy: TwoLayers, random: np.random.Generator) -> Outcome:
    inputs, hidden = toy.inputs(random, _FIBER_SAMPLES), hidden_parameters(toy)
    fibers = [build(toy, random) for build in FIBERS]
    change, neurons = float(np.linalg.norm(fibers[0].twin.first - toy.first)), len(fibers[1].twin.first)
    claims = [
        measured("hidden", f"Parameters hidden, of {toy.first.size:,}", "1,792", hidden, ",d", hidden == 1792),
        measured("change", "The hidden change: ‖Δ‖", "42", change, ".1f", abs(change / 42 - 1) < 0.1),
        measured("neurons", "Neurons in the wider twin", "34", neurons, "d", neurons == 34),
    ]
    for letter, fiber in zip("abcd", fibers, strict=True):
        most = fiber.largest_difference(toy, inputs)
        statement = f"Logit change from {fiber.name}"
        claims.append(measured(f"fiber_{letter}", statement, "about 1e-14", most, ".1e", most < 1e-12))
    return Outcome(claims=tuple(claims))


def _dimension(name: str, toy: str, paper: str, found: IntrinsicDimension, expected: range) -> Claim:
    statement, value = f"{toy}: the intrinsic dimension", found.local_pca
    if value is None:
        return Claim(name=name, statement=statement, paper=paper, note="the two estimators disagree")
    return measured(name, statement, paper, value, "d", value in expected)
