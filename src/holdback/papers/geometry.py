"""Every number of "The Geometry of Last-Layer Model Stealing", by the paper's own plain method."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from holdback.auditing.geometry.alignment import align_affine, align_orthogonal
from holdback.auditing.geometry.direct import DirectFit, solve_direct
from holdback.auditing.geometry.spectrum import intrinsic_dimension, largest_ratio
from holdback.auditing.result import IntrinsicDimension
from holdback.core.report import Chart, ReferenceLine, Series
from holdback.core.run import Run
from holdback.core.stats import Floats
from holdback.papers.options import ReproductionOptions
from holdback.papers.result import Claim, DataTable, ExperimentOutcome, agreement, measured
from holdback.papers.toys import CONTENT, FIBERS, WIDTH, OneLayer, TwoLayers, hidden_parameters

SAMPLES, SPECTRUM_SAMPLES = 3000, 192


@dataclass(frozen=True)
class LinearSpan:
    values: Floats
    rank: int
    gap: float
    basis: Floats


def span_of(logits: Floats) -> LinearSpan:
    """From the first few rows, which is all that exact logits need."""
    _, values, right = np.linalg.svd(logits[:SPECTRUM_SAMPLES], full_matrices=False)
    return _span(values, right.T)


def noisy_span_of(logits: Floats) -> LinearSpan:
    """From every row. The Gram matrix is quicker, and the noise is far above the digits that it loses."""
    squares, vectors = np.linalg.eigh(logits.T @ logits)
    return _span(np.sqrt(squares[::-1]), vectors[:, ::-1])


def fit_quadric(logits: Floats, span: LinearSpan) -> DirectFit:
    return solve_direct(logits @ span.basis, np.ones(len(logits)), zero_corner=False)


def layer_from(span: LinearSpan, fit: DirectFit) -> Floats:
    """U M⁻¹, where A = MᵀM."""
    assert fit.form is not None
    layer: Floats = span.basis @ np.linalg.inv(np.linalg.cholesky(fit.form).T)
    return layer


def _span(values: Floats, vectors: Floats) -> LinearSpan:
    rank, gap = largest_ratio(values)
    return LinearSpan(values, rank, gap, vectors[:, :rank])


def polar_cosine(
    form: Floats, surface: Callable[[Floats], Floats], start: Floats, direction: Floats, step: float = 1e-6
) -> float:
    """The cosine between the polar normal A·x and a tangent that is found without A, by a forward difference.

    `surface` takes an input to its point x, in coordinates that are centred on the ellipsoid xᵀAx = 1.
    """
    point = surface(start)
    tangent, normal = surface(start + step * direction) - point, form @ point
    return float(abs(normal @ tangent) / (np.linalg.norm(normal) * np.linalg.norm(tangent)))


_DEVIATIONS = (1e-4, 1e-3, 1e-2, 0.1, 1.0)
_PAPER_GAPS = (2.48e4, 2.49e3, 2.48e2, 24.6, 2.56)
_PAPER_ERRORS = (3.0e-6, 3.2e-5, 3.0e-4, 2.9e-3, 3.6e-2)
_CONFINED_RANK = 50


def width(toy: OneLayer, random: np.random.Generator) -> ExperimentOutcome:
    span = span_of(toy.logits(toy.inputs(random, SPECTRUM_SAMPLES)))
    orders, indices = math.log10(span.gap), tuple(map(float, range(1, len(span.values) + 1)))
    figure = Chart(
        title="Figure 1: the spectrum of the logits",
        caption=f"{len(span.values)} logit vectors of a toy model of width {WIDTH}.",
        x_label="Index",
        y_label="Singular value",
        series=(Series(label="Singular values", x=indices, y=tuple(span.values.tolist()), style="line"),),
        marks=(ReferenceLine(label=f"ĥ = {span.rank}", at=span.rank + 0.5),),
        log_y=True,
    )
    claims = (
        measured("width", "The recovered width", "64", span.rank, "d", span.rank == WIDTH),
        measured("drop", "Orders of magnitude in the drop", "14", orders, ".1f", orders >= 13),
    )
    return ExperimentOutcome(claims=claims, figures=(figure,))


def recovery(toy: OneLayer, random: np.random.Generator) -> ExperimentOutcome:
    logits = toy.logits(toy.inputs(random, SAMPLES))
    span = span_of(logits)
    fit = fit_quadric(logits, span)
    assert fit.form is not None
    layer = layer_from(span, fit)
    orthogonal, affine = align_orthogonal(layer, toy.head), align_affine(layer, toy.head).rms
    rotation = orthogonal.transform / np.linalg.norm(orthogonal.transform, 2)
    turn = float(np.linalg.norm(rotation - np.eye(WIDTH)))
    cosine = polar_cosine(fit.form, lambda inputs: toy.logits(inputs) @ span.basis, *toy.inputs(random, 2))
    rms = orthogonal.rms
    claims = (
        measured("orthogonal_rms", "RMS error up to a rotation", "6e-16", rms, ".1e", rms < 1e-14),
        measured("affine_rms", "RMS error up to a linear map", "the same", affine, ".1e", affine < 1e-14),
        measured("rotation", "The rotation is generic: ‖Ω − I‖", "11.5", turn, ".1f", abs(turn / 11.5 - 1) < 0.1),
        measured("polar_cosine", "Cosine of tangent and polar normal", "5.8e-7", cosine, ".1e", cosine < 1e-5),
    )
    return ExperimentOutcome(claims=claims)


def noise(toy: OneLayer, random: np.random.Generator) -> ExperimentOutcome:
    clean = toy.logits(toy.inputs(random, SAMPLES))
    ranks, gaps, errors = [], [], []
    for deviation in _DEVIATIONS:
        logits = clean + random.normal(0, deviation, clean.shape)
        span = noisy_span_of(logits)
        ranks.append(span.rank)
        gaps.append(span.gap)
        errors.append(align_orthogonal(layer_from(span, fit_quadric(logits, span)), toy.head).rms)
    claims = (
        _in_range("noisy_width", "The width at every σ", "64", ranks, "d", (WIDTH, WIDTH)),
        _in_range("noisy_gap", "The gap times σ", "2.5", np.multiply(gaps, _DEVIATIONS).tolist(), ".2f", (2.2, 2.8)),
        _in_range(
            "noisy_rms", "RMS error over σ", "0.036", np.divide(errors, _DEVIATIONS).tolist(), ".3f", (0.027, 0.04)
        ),
    )
    rows = zip(_DEVIATIONS, ranks, gaps, _PAPER_GAPS, errors, _PAPER_ERRORS, strict=True)
    table = DataTable(
        title="Table 1: noise on the logits",
        header=("σ", "ĥ", "Gap", "In the paper", "RMS error", "In the paper"),
        rows=tuple(tuple(map(format, row, ("g", "d", ".3g", ".3g", ".1e", ".1e"))) for row in rows),
    )
    figure = Chart(
        title="Figure 2, left: the rank is robust and the layer is fragile",
        caption="The gap falls as 1/σ and stays above 1. The error up to a rotation grows as σ.",
        x_label="Noise σ",
        y_label="Gap, or RMS error",
        series=(
            Series(label="Gap", x=_DEVIATIONS, y=tuple(gaps), style="line"),
            Series(label="RMS error", x=_DEVIATIONS, y=tuple(errors), style="line"),
            Series(label="The paper", x=_DEVIATIONS * 2, y=_PAPER_GAPS + _PAPER_ERRORS, style="points"),
        ),
        log_x=True,
        log_y=True,
    )
    return ExperimentOutcome(claims=claims, tables=(table,), figures=(figure,))


def effective_rank(toy: OneLayer, random: np.random.Generator) -> ExperimentOutcome:
    inputs = toy.inputs(random, SPECTRUM_SAMPLES)
    inputs[:, _CONFINED_RANK:] = 0
    rank = span_of(toy.logits(inputs)).rank
    statement = f"The rank of states confined to {_CONFINED_RANK} dimensions"
    claim = measured("effective_rank", statement, "the effective rank", rank, "d", rank == _CONFINED_RANK)
    return ExperimentOutcome(claims=(claim,))


def _in_range(
    name: str, statement: str, paper: str, values: list[float] | list[int], style: str, limits: tuple[float, float]
) -> Claim:
    ends = dict.fromkeys(format(end, style) for end in (min(values), max(values)))
    holds = limits[0] <= min(values) and max(values) <= limits[1]
    note = f"from {limits[0]:g} to {limits[1]:g} counts as agreeing" if limits[0] < limits[1] else ""
    shown = " to ".join(ends)
    return Claim(name=name, statement=statement, paper=paper, measured=shown, agreement=agreement(holds), note=note)


_DIMENSION_SAMPLES, _FIBER_SAMPLES = 4000, 1000


def bottleneck(one: OneLayer, two: TwoLayers, random: np.random.Generator) -> ExperimentOutcome:
    plain, bent = (toy.logits(toy.inputs(random, _DIMENSION_SAMPLES)) for toy in (one, two))
    plain_span, span = span_of(plain), span_of(bent)
    control, found = intrinsic_dimension(plain @ plain_span.basis), intrinsic_dimension(bent @ span.basis)
    fit = fit_quadric(bent[:SAMPLES], span)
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
    return ExperimentOutcome(claims=claims, figures=(figure,))


def wall(toy: TwoLayers, random: np.random.Generator) -> ExperimentOutcome:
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
    return ExperimentOutcome(claims=tuple(claims))


def _dimension(name: str, toy: str, paper: str, found: IntrinsicDimension, expected: range) -> Claim:
    statement, value = f"{toy}: the intrinsic dimension", found.local_pca
    if value is None:
        return Claim(name=name, statement=statement, paper=paper, note="the two estimators disagree")
    return measured(name, statement, paper, value, "d", value in expected)


def reproduce(options: ReproductionOptions, run: Run) -> ExperimentOutcome:
    progress = run.progress
    first, second = np.random.default_rng(options.seed), np.random.default_rng(options.seed + 1)
    one, two = OneLayer.draw(first), TwoLayers.draw(second)
    parts: tuple[Callable[[], ExperimentOutcome], ...] = (
        lambda: width(one, first),
        lambda: recovery(one, first),
        lambda: noise(one, first),
        lambda: effective_rank(one, first),
        lambda: bottleneck(one, two, second),
        lambda: wall(two, second),
    )
    outcome = ExperimentOutcome(
        not_tried=("GPT-2: its rank of 757 is quoted from other work; holdback audit measures it",)
    )
    with progress.bar("Measuring the toy models", len(parts)) as advance:
        for part in parts:
            outcome += part()
            advance(1)
    return outcome
