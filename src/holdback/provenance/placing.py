"""Where output vectors lie, measured against a known last layer."""

from collections.abc import Iterator, Sequence

import numpy as np

from holdback.geometry.alignment import visible_layer
from holdback.geometry.arrays import centred, svd
from holdback.geometry.costs import linear_size
from holdback.geometry.soft_cap import row_offsets, uncapped
from holdback.model.served_layer import ServedLayer
from holdback.results.match import Placement
from holdback.stats import Floats

SPARE_TOKENS = 16
"""Any values fit as many tokens as the layer is wide. Only those beyond test it."""


def place(layer: ServedLayer, tokens: Sequence[int], vectors: Floats) -> Iterator[Placement]:
    """`vectors` is [prompts, tokens], with NaN where unknown. One with too few values is left out."""
    ids = np.array(tokens, int)
    groups: dict[tuple[int, ...], list[Floats]] = {}
    for vector in vectors:
        usable = np.flatnonzero(np.isfinite(vector) & (ids >= 0) & (ids < layer.size))[: linear_size(layer.width)]
        if len(usable) >= layer.width + SPARE_TOKENS and np.ptp(vector[usable]) > 0:
            groups.setdefault(tuple(ids[usable].tolist()), []).append(vector[usable])
    for shared, rows in groups.items():
        yield from _place(layer, shared, np.array(rows))


def _place(layer: ServedLayer, tokens: Sequence[int], vectors: Floats) -> Iterator[Placement]:
    rows = layer.rows(tokens)
    constant = np.zeros(len(tokens)) if layer.shift is None else rows @ layer.shift
    constant = centred(constant if layer.bias is None else constant + layer.bias[list(tokens)], 0)
    basis, scales, _ = svd(visible_layer(rows, gain=layer.gain, norm=layer.norm))
    rank = int((scales > 1e-9 * scales[0]).sum())
    basis, scales = basis[:, :rank], scales[:rank]
    if layer.cap:
        vectors = uncapped(vectors + row_offsets(vectors, layer.cap, basis, constant), layer.cap)
    has_ellipsoid = layer.norm is not None and rank == layer.width - (layer.norm == "layer")
    for vector in centred(vectors, 1):
        inside = (vector - constant) @ basis
        error = float(np.linalg.norm(vector - constant - basis @ inside)) / (len(tokens) - 1 - rank) ** 0.5
        radius, stderr = _radius(inside / scales, error / scales, layer.width) if has_ellipsoid else (None, None)
        spread = float(vector.std())
        yield Placement(tokens=len(tokens), spread=spread, distance=error / spread, radius=radius, radius_stderr=stderr)


def _radius(state: Floats, errors: Floats, width: int) -> tuple[float, float]:
    """The RMS of a normalised state, less what the errors of its coordinates add, and its standard error."""
    square = (np.square(state).sum() - np.square(errors).sum()) / width
    variance = (4 * np.square(state * errors).sum() + 2 * (errors**4).sum()) / width**2
    radius = float(np.sqrt(max(square, 0)))
    return radius, float(np.sqrt(variance)) / (2 * max(radius, 1))
