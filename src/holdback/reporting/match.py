"""A match, in words."""

from holdback.reporting.formats import UNKNOWN, counted
from holdback.reporting.report import Report, Table
from holdback.results.chart import Chart, ReferenceLine, Series
from holdback.results.match import Comparison, MatchResult

CAVEAT = "This is evidence and not proof: whoever has recovered a model's last layer can imitate it."
_HEADLINES = {
    "same": "The server's outputs come from the same last layer as this model's.",
    "related": "The server's last layer is related to this model's, as that of a quantised or lightly tuned copy is.",
    "different": "The server's outputs come from a different last layer.",
    None: "The match is inconclusive.",
}
_CLOSE_MARGIN = 1.5


def report_match(result: MatchResult) -> Report:
    found, details = result.comparison, list(result.reasons)
    if result.margin:
        close = " That is close: try more --vectors or another --seed." if result.margin < _CLOSE_MARGIN else ""
        details.insert(0, f"The margin to the nearest other answer is a factor of {result.margin:,.1f}.{close}")
    if result.relation == "different":
        details.append("A copy whose last layer was tuned at length, or cut to 4 bits, also comes out as different.")
    tried = [f"{counted(result.traffic.requests, 'request')} in all"]
    if found:
        vectors, tokens = counted(len(found.placements), "vector"), found.placements[0].tokens
        tried.insert(0, f"{vectors} of {tokens:,} values, through {found.channel} on {found.route}")
    return Report(
        title="Match",
        subject=f"{result.settings.model} and {result.settings.url}",
        model=result.model,
        tone="neutral" if result.relation else "unsure",
        headline=_HEADLINES[result.relation],
        details=details,
        caveat=CAVEAT,
        summary_tables=[_table(found)] if found else [],
        charts=[_chart(found)] if found else [],
        tried=tried,
    )


def _table(found: Comparison) -> Table:
    radius = UNKNOWN if found.radius is None else f"{found.radius:.4f}"
    return Table(
        title="Where the outputs lie",
        header=("Median", "Measured", "Same", "Related"),
        rows=[
            (
                "Distance from the subspace",
                f"{found.distance:.1e}",
                f"≤ {found.same_distance:.1e}",
                f"≤ {found.related_distance:.1e}",
            ),
            ("Radius on the ellipsoid", radius, "about 1", "any"),
        ],
        note="The distance is a share of a vector's spread. Both limits allow for how exactly values could be read.",
    )


def _chart(found: Comparison) -> Chart:
    distances = tuple(max(each.distance, 1e-12) for each in found.placements)
    return Chart(
        title="Each vector",
        caption="Outputs of a random layer lie at a distance near 1.",
        x_label="Prompt",
        y_label="Distance from the subspace",
        series=(Series(label="Vectors", x=tuple(range(1, len(distances) + 1)), y=distances, style="points"),),
        marks=(
            ReferenceLine(label="Same, below", at=found.same_distance, axis="y"),
            ReferenceLine(label="Related, below", at=found.related_distance, axis="y"),
        ),
        log_y=True,
    )
