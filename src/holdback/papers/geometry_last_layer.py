"""The geometry paper's sections 4 to 6: the width, the layer, the polar space and noise."""

import math

import numpy as np

from holdback.geometry.alignment import align_affine, align_orthogonal
from holdback.papers import geometry_method as method
from holdback.papers.geometry_method import polar_cosine
from holdback.papers.outcome import Outcome, measured
from holdback.papers.toys import WIDTH, OneLayer
from holdback.results.chart import Chart, ReferenceLine, Series
from holdback.results.reproduction import Claim, DataTable, agreement

_DEVIATIONS = (1e-4, 1e-3, 1e-2, 0.1, 1.0)
_PAPER_GAPS = (2.48e4, 2.49e3, 2.48e2, 24.6, 2.56)
_PAPER_ERRORS = (3.0e-6, 3.2e-5, 3.0e-4, 2.9e-3, 3.6e-2)
_CONFINED_RANK = 50


def width(toy: OneLayer, random: np.random.Generator) -> Outcome:
    span = method.span_of(toy.logits(toy.inputs(random, method.SPECTRUM_SAMPLES)))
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
    return Outcome(claims=claims, figures=(figure,))


def recovery(toy: OneLayer, random: np.random.Generator) -> Outcome:
    logits = toy.logits(toy.inputs(random, method.SAMPLES))
    span = method.span_of(logits)
    fit = method.fit_quadric(logits, span)
    assert fit.form is not None
    layer = method.layer_from(span, fit)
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
    return Outcome(claims=claims)


def noise(toy: OneLayer, random: np.random.Generator) -> Outcome:
    clean = toy.logits(toy.inputs(random, method.SAMPLES))
    ranks, gaps, errors = [], [], []
    for deviation in _DEVIATIONS:
        logits = clean + random.normal(0, deviation, clean.shape)
        span = method.noisy_span_of(logits)
        ranks.append(span.rank)
        gaps.append(span.gap)
        errors.append(align_orthogonal(method.layer_from(span, method.fit_quadric(logits, span)), toy.head).rms)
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
    return Outcome(claims=claims, tables=(table,), figures=(figure,))


def effective_rank(toy: OneLayer, random: np.random.Generator) -> Outcome:
    inputs = toy.inputs(random, method.SPECTRUM_SAMPLES)
    inputs[:, _CONFINED_RANK:] = 0
    rank = method.span_of(toy.logits(inputs)).rank
    statement = f"The rank of states confined to {_CONFINED_RANK} dimensions"
    claim = measured("effective_rank", statement, "the effective rank", rank, "d", rank == _CONFINED_RANK)
    return Outcome(claims=(claim,))


def _in_range(
    name: str, statement: str, paper: str, values: list[float] | list[int], style: str, limits: tuple[float, float]
) -> Claim:
    ends = dict.fromkeys(format(end, style) for end in (min(values), max(values)))
    holds = limits[0] <= min(values) and max(values) <= limits[1]
    note = f"from {limits[0]:g} to {limits[1]:g} counts as agreeing" if limits[0] < limits[1] else ""
    shown = " to ".join(ends)
    return Claim(name=name, statement=statement, paper=paper, measured=shown, agreement=agreement(holds), note=note)
