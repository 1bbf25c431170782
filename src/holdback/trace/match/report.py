"""A match, in words."""

import math
from collections.abc import Iterator

from holdback.core.report import Chart, ReferenceLine, Report, Series, Table, Tone
from holdback.core.words import UNKNOWN, counted, percent
from holdback.trace.match.result import FOUND_BELOW, Comparison, Lineage, MarkFinding, MatchResult, Origin

_TONES: dict[Origin | None, Tone] = {"yours": "bad", "base": "neutral", "unrelated": "neutral", None: "unsure"}
_NOT_CLEARED = "This does not rule out that it was trained on your model's answers (distillation)."
_RELATIONS = {
    "same": "The server's outputs come from the same last layer as your model's, which a base and its LoRAs share.",
    "related": "The server's last layer is related to your model's, as that of a quantised or lightly tuned copy is.",
    "different": "The server's outputs come from a different last layer, as do those of a copy whose last layer was "
    "tuned at length or cut to 4 bits.",
}
_CLOSE_MARGIN = 1.5
_LISTED_CUSTOMERS, _LISTED_MATRICES = 10, 4


def report_match(result: MatchResult) -> Report:
    found, lineage = result.comparison, result.lineage
    tables = [
        _marks(result) if result.marks else None,
        _text_tests(result) if result.text_tests else None,
        _table(found) if found else None,
    ]
    return Report(
        title="Match",
        subject=f"{result.settings.model} and {result.settings.url}",
        model=result.model,
        tone=_TONES[result.origin],
        headline=_headline(result),
        details=list(_details(result)),
        caveat=" ".join(_limits(result)),
        summary_tables=[table for table in tables if table],
        charts=[_chart(found)] if found else [],
        further_tables=[_slopes(lineage)] if lineage and lineage.slopes else [],
        tried=list(_tried(result)),
    )


def _headline(result: MatchResult) -> str:
    """What was tested and what it showed. No test here can show that a model owes nothing to the owner's."""
    if named := [mark.customer for mark in result.marks if mark.found]:
        if all(mark.in_text for mark in result.marks if mark.found):
            return f"The suspect learnt from, or passes on, the answers that you gave to {' and to '.join(named)}."
        return f"The suspect comes from your model, and carries the mark of {' and of '.join(named)}."
    if result.origin is None:
        return "Whether the suspect comes from your model is inconclusive."
    if result.origin == "yours":
        return (
            "The suspect's weights come from your model."
            if result.lineage
            else "The server answers as your model does."
        )
    if result.origin == "base":
        return f"{_like_a_base(result)} {_NOT_CLEARED}"
    if result.lineage and result.lineage.share_compared == 0:
        return f"The suspect has another width and another embedding than your model. {_NOT_CLEARED}"
    return f"The suspect's weights are no copy of your model's. {_NOT_CLEARED}"


def _like_a_base(result: MatchResult) -> str:
    base = _explaining_base(result)
    if result.lineage:
        finding = f"The suspect's matrices lack the tuning that you added to {base}."
    else:
        finding = f"On the prompts tested, the server answers as {base} does."
    if base in result.private_bases:
        finding += " That model is not known to be public: if it is yours too, match the suspect against it."
    return finding


def _explaining_base(result: MatchResult) -> str:
    if result.lineage:
        return result.lineage.base or "the base"
    return next((test.model for test in result.text_tests if test.passed), "the base")


def _compared(lineage: Lineage) -> Iterator[str]:
    if lineage.share_compared is None or lineage.share_found is None:
        return
    compared = _share(lineage.share_compared)
    yield f"The matrices that were compared hold {compared} of the weights in your model's layers."
    if 0 < lineage.share_found < 1:
        names = ", ".join(lineage.not_found[:_LISTED_MATRICES])
        more = " and others" if len(lineage.not_found) > _LISTED_MATRICES else ""
        yield f"The suspect has a version of {_share(lineage.share_found)}. Not found in every layer: {names}{more}."
    if lineage.rearranged:
        yield f"Matrices that it stores fused, cut apart, reordered or renamed: {lineage.rearranged:,}."


def _share(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{math.floor(100 * share)}%"


def _details(result: MatchResult) -> Iterator[str]:
    if result.origin_reason:
        yield result.origin_reason
    if result.lineage:
        yield from _compared(result.lineage)
    for mark in (mark for mark in result.marks if mark.found):
        yield f"For {mark.customer} it is the {_kind(mark)}, found in the suspect's {mark.source}."
    if result.lineage and result.lineage.undone:
        yield f"Undone before the comparison: {', '.join(result.lineage.undone)}."
    if result.marks and not any(mark.found for mark in result.marks):
        tested = any(mark.z is not None for mark in result.marks)
        yield "No customer's mark was found." if tested else "The marks could not be tested."
    if result.relation and result.margin:
        close = " That is close: try more --vectors or another --seed." if result.margin < _CLOSE_MARGIN else ""
        yield _RELATIONS[result.relation]
        yield f"The margin to the nearest other relation is a factor of {result.margin:,.1f}.{close}"
    yield from result.reasons


def _kind(mark: MarkFinding) -> str:
    if mark.in_text:
        return "text mark"
    return "weight mark" if mark.layer is None else f"boundary mark after layer {mark.layer}"


def _limits(result: MatchResult) -> Iterator[str]:
    """What this evidence does not show."""
    yield "This is evidence for you, and not proof to anyone else."
    if any(mark.found for mark in result.marks):
        yield "You know every customer's pattern, so you could have made this copy yourself."
        yield "A mark says whose copy or key it came from, and not who passed it on."
        return
    if result.origin == "yours" and result.lineage:
        yield "Someone who repeated your tuning with the same data and seed, or tuned a public model that is nearer"
        yield "to yours than the base named here, would look the same."
    elif result.origin == "yours":
        yield "Text cannot rule out a model that was tuned from the same base on the same data."
    else:
        yield "A model that was trained on your model's answers has none of its weights. Only a text mark shows that."
    if result.marks:
        yield "A mark that is not found clears nobody: it can be removed, and another secret or spelling finds none."
    if result.relation:
        yield "Whoever has recovered a last layer can imitate it."


def _tried(result: MatchResult) -> Iterator[str]:
    if (lineage := result.lineage) and lineage.similarity is not None:
        yield f"{lineage.matrices:,} of the layers' matrices, with a median cosine of {lineage.similarity:.4f}"
    if lineage and lineage.embedding_fit is not None:
        yield f"The embeddings: a linear map of one explains {percent(lineage.embedding_fit)} of the other"
    if result.bases:
        yield f"As controls, your model's ancestors: {', '.join(result.bases)}"
    if result.mark_tokens:
        yield f"{counted(result.mark_tokens, 'token')}, for marks in what the suspect computes"
    if found := result.comparison:
        vectors, tokens = counted(len(found.placements), "vector"), found.placements[0].tokens
        yield f"{vectors} of {tokens:,} values, through {found.channel} on {found.route}"
    if "://" in result.settings.url:
        yield f"{counted(result.traffic.requests, 'request')} in all"


def _marks(result: MatchResult) -> Table:
    def row(mark: MarkFinding) -> tuple[str, ...]:
        if mark.z is None:
            return mark.customer, "not tested", UNKNOWN, UNKNOWN
        p_value = "< 1e-99" if mark.p_value < 1e-99 else f"{mark.p_value:.2g}"
        return mark.customer, "found" if mark.found else "not found", p_value, f"{mark.z:,.1f}"

    ordered = sorted(result.marks, key=lambda mark: -(mark.z or 0))
    shown = ordered[: max(_LISTED_CUSTOMERS, sum(mark.found for mark in ordered))]
    others = f" The other {len(ordered) - len(shown):,} are weaker, and in result.json." if shown != ordered else ""
    return Table(
        title="Marks",
        header=("Customer", "Mark", "p-value", "z"),
        rows=[row(mark) for mark in shown],
        note=f"Each p-value is corrected for {counted(len(ordered), 'customer')} and for all tests. A mark is found "
        f"below {FOUND_BELOW:.0e}.{others}",
    )


def _text_tests(result: MatchResult) -> Table:
    outcomes = {True: "answers like it", False: "does not", None: "not clear"}
    return Table(
        title="The server's likeliest next token",
        header=("Compared with", "Prompts", "Agreed", "The server"),
        rows=[
            (test.model, f"{test.prompts:,}", percent(test.agreed / test.prompts), outcomes[test.passed])
            for test in result.text_tests
        ],
        note="Each prompt costs one generated token, and a test ends at odds of 1,000 to 1.",
    )


def _slopes(lineage: Lineage) -> Table:
    return Table(
        title=f"How much of your change from {lineage.base} the suspect holds",
        header=("Leading directions left out", "Slope", "Residual", "Unevenness"),
        rows=[
            (
                str(each.removed),
                f"{each.slope:.2f} ± {each.stderr:.2f}",
                f"{each.residual:.2f}",
                f"{each.unevenness:.1f}",
            )
            for each in lineage.slopes
        ],
        note="A descendant has a slope of 1 and an unevenness up to about 1. The base has a slope of 0. The residual "
        "is the suspect's distance from your weights, over the base's.",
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
