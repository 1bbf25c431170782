"""What only the owner can do: set the outsider's findings beside the true weights."""

from dataclasses import dataclass

import numpy as np
import torch

from holdback.auditing.geometry.alignment import visible_layer
from holdback.auditing.geometry.arrays import Indices
from holdback.auditing.geometry.linear import LinearRecovery
from holdback.auditing.result import Norm, SpanStatus, TrueLayer
from holdback.auditing.true_layer import LastLayer
from holdback.core.stats import Floats
from holdback.model.opening import Model

_NO_RANK: dict[SpanStatus, str] = {
    "no gap": "The spectrum has no gap, so the width is unknown. That does not show that nothing leaks.",
    "too few rows": "The model gives too few different outputs to measure.",
    "too few columns": "The vocabulary is too small to measure.",
    "not finite": "Too many outputs are NaN or infinite. Try --dtype float32.",
}


@dataclass(frozen=True)
class Shape:
    """The width and the norm that the outputs gave. What the weights contradict is None, with a reason."""

    hidden_size: int | None
    norm: Norm | None
    reasons: tuple[str, ...] = ()


def describe_layer(model: Model, layer: LastLayer) -> TrueLayer:
    head = layer.head
    return TrueLayer(
        width=head.weight.shape[1],
        model_width=model.architecture.width,
        vocabulary=len(head.weight),
        norm=layer.norm,
        head_bias=head.bias is not None,
        logit_scale=head.scale,
        soft_cap=head.cap,
        tied=layer.tied,
        share=head.weight.numel() / model.architecture.parameters,
    )


def true_rows(layer: LastLayer, tokens: Indices, *, logits: bool) -> Floats:
    """As far as outputs can show them."""
    weight = layer.head.weight.detach()[torch.from_numpy(tokens)].cpu().double().numpy()
    gain = None if layer.gain is None else layer.gain.numpy()
    return visible_layer(weight * layer.head.scale, gain=gain, norm=layer.norm, logits=logits)


def same_layer(first: LastLayer, second: LastLayer) -> bool:
    """Value for value, in all that outputs can show."""
    if (first.norm, first.head.scale, first.head.cap) != (second.norm, second.head.scale, second.head.cap):
        return False
    return (
        _is_same(first.head.weight, second.head.weight)
        and _is_same(first.head.bias, second.head.bias)
        # The gain and the shift are measured by running the norm, so they carry its rounding.
        and _is_same(first.gain, second.gain, tolerance=1e-6)
        and _is_same(first.shift, second.shift, tolerance=1e-6)
    )


def _is_same(one: torch.Tensor | None, other: torch.Tensor | None, tolerance: float = 0) -> bool:
    if one is None or other is None:
        return one is None and other is None
    return one.shape == other.shape and torch.allclose(one, other, rtol=tolerance, atol=tolerance)


def confirm(linear: LinearRecovery, true: TrueLayer, rows: Floats) -> Shape:
    if linear.rank is None:
        crowded = linear.status == "no gap" and true.vocabulary < true.width * 1.1 + 10
        why = f"A gap needs more tokens than dimensions, and there are {true.vocabulary:,} for {true.width:,}."
        return Shape(None, None, (_NO_RANK[linear.status], *([why] if crowded else [])))
    if linear.rank != true.rank:
        return Shape(None, None, (_explain_rank(linear.rank, true.rank, rows),))
    if true.norm is None:
        return Shape(linear.rank, None, ("No norm comes directly before the head, so there is no ellipsoid.",))
    if linear.hidden_size != true.width:
        return Shape(None, None, (f"The width, {true.width}, is odd, so the rank does not tell it or the norm.",))
    return Shape(linear.hidden_size, linear.norm)


def _explain_rank(found: int, allowed: int, rows: Floats) -> str:
    opening = f"The effective rank is {found:,}, where the layer's shape allows {allowed:,}:"
    if found > allowed:
        return f"{opening} rounding, or what follows the head, adds directions."
    sample = rows[: 4 * allowed]
    own = int(np.linalg.matrix_rank(sample, tol=1e-6 * np.linalg.norm(sample, 2)))
    if own < allowed:
        return f"{opening} the weights themselves have rank {own:,}."
    return f"{opening} the states move too little in the other directions to show at this precision."
