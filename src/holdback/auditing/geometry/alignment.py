"""How near a recovered layer is to the true one, after the best map of the kind that outputs leave open."""

from dataclasses import dataclass

import numpy as np

from holdback.auditing.geometry.arrays import AnyFloats, centred, root_mean_square
from holdback.auditing.result import Norm
from holdback.core.stats import Floats


@dataclass(frozen=True)
class LayerError:
    relative: float
    """The error's Frobenius norm over the true layer's."""
    rms: float
    transform: Floats


def visible_layer(
    weight: AnyFloats, *, gain: AnyFloats | None = None, norm: Norm | None = None, logits: bool = False
) -> Floats:
    """What outputs can show of `weight`, [tokens, width]. The norm's gain cannot be told apart from it.

    LayerNorm never feeds it the all-ones direction, and log-probabilities hide the mean of its rows.
    """
    layer = np.asarray(weight, np.float64)
    if gain is not None:
        layer = layer * np.asarray(gain, np.float64)
    if norm == "layer":
        layer = centred(layer, 1)
    return layer if logits else centred(layer, 0)


def align_affine(recovered: Floats, truth: Floats) -> LayerError:
    basis, triangle = np.linalg.qr(recovered)
    return _measure(recovered, truth, np.linalg.lstsq(triangle, basis.T @ truth, rcond=None)[0])


def align_orthogonal(recovered: Floats, truth: Floats, *, scaled: bool = True) -> LayerError:
    """After the best rotation or reflection and, if `scaled`, the best single factor."""
    left, values, right = np.linalg.svd(recovered.T @ truth, full_matrices=False)
    factor = values.sum() / np.square(recovered).sum() if scaled else 1.0
    return _measure(recovered, truth, factor * left @ right)


def _measure(recovered: Floats, truth: Floats, transform: Floats) -> LayerError:
    rms = root_mean_square(recovered @ transform - truth)
    return LayerError(rms / root_mean_square(truth), rms, transform)
