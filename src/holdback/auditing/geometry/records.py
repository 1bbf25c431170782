"""From the geometry's arrays to the records of a result."""

from holdback.auditing.geometry.linear import LinearRecovery
from holdback.auditing.result import Condition, Rotation, Span


def span_of(linear: LinearRecovery) -> Span:
    return Span(
        status=linear.status,
        effective_rank=linear.rank,
        gap=linear.gap.ratio if linear.gap else None,
        residual=linear.gap.residual if linear.gap else None,
        rows=len(linear.rows),
        columns=len(linear.columns),
        spectrum=tuple(float(f"{value:.4g}") for value in linear.spectrum),
    )


def regularity_of(
    span: Span | None, rotation: Rotation | None = None, *, true_rank: int | None = None
) -> tuple[Condition, ...]:
    """R1, a gap at full rank; R2, one ellipsoid that fits; R3, that it also fits vectors it never saw."""
    return (_gap_condition(span, true_rank), *_ellipsoid_conditions(rotation))


def _gap_condition(span: Span | None, true_rank: int | None) -> Condition:
    if span is None:
        return Condition(name="R1", met=None, evidence="no vectors were collected")
    if span.gap is None:
        return Condition(name="R1", met=False, evidence=f"{span.status} in {span.rows:,} × {span.columns:,} values")
    evidence = f"the spectrum drops by a factor of {span.gap:,.3g} after {span.effective_rank} values"
    if true_rank not in (None, span.effective_rank):
        return Condition(name="R1", met=False, evidence=f"{evidence}, where the weights allow {true_rank}")
    return Condition(name="R1", met=True, evidence=evidence)


def _ellipsoid_conditions(rotation: Rotation | None) -> tuple[Condition, Condition]:
    if rotation is None:
        unfitted = "the ellipsoid was not fitted"
        return Condition(name="R2", met=None, evidence=unfitted), Condition(name="R3", met=None, evidence=unfitted)
    counts = f"{rotation.samples:,} samples for {rotation.unknowns:,} unknowns"
    if rotation.status != "found":
        return (
            Condition(name="R2", met=False, evidence=f"{rotation.status}, from {counts}"),
            Condition(name="R3", met=None, evidence="there is no ellipsoid to check"),
        )
    return (
        Condition(name="R2", met=True, evidence=f"positive definite, axis ratio {rotation.axis_ratio:,.3g}, {counts}"),
        Condition(name="R3", met=True, evidence=f"unseen vectors miss the surface by {rotation.held_out_residual:.1e}"),
    )
