"""The price of a copy from answers, as the pages of `plan` and `check` show it."""

from holdback.core.report import Chart, ReferenceLine, Series, Table
from holdback.core.words import counted, percent
from holdback.decide.distillation.result import CHECKS, HALF, Distillation, PricePoint


def dollars(amount: float) -> str:
    return "under one cent" if amount < 0.01 else f"${amount:,.2f}"


def price_table(distillation: Distillation) -> Table:
    curves = (("Sampled", distillation.curve), ("Greedy", distillation.greedy_curve))
    extra = f" and {distillation.top_logprobs} log-probabilities at each token" if distillation.top_logprobs else ""
    note = (
        f"A thief can train the model {distillation.student} on your answers{extra}, which is called distillation. "
        "Recovery is how much of the way from that model to yours the copy gets, tested on "
        f"{counted(distillation.scoring_rows, 'other prompt')}. Tokens count prompts and answers, as a quota does. "
        "A better attack may pay less."
    )
    if distillation.check:
        note += f" A low recovery shows nothing here: {CHECKS[distillation.check]}."
    return Table(
        title="What a copy from answers costs",
        header=("Answers", "Tokens", "Recovery"),
        rows=[
            (kind, f"{point.tokens:,}", percent(point.recovery, point.stderr))
            for kind, curve in curves
            for point in curve
        ],
        note=note,
    )


def price_chart(distillation: Distillation) -> Chart:
    quotas = sorted({point.tokens for point in (*distillation.curve, *distillation.greedy_curve)})

    def series(label: str, curve: tuple[PricePoint, ...]) -> Series:
        return Series(
            label=label,
            x=tuple(quotas.index(point.tokens) for point in curve),
            y=tuple(point.recovery for point in curve),
            errors=tuple(point.stderr or 0 for point in curve),
        )

    curves = (("Sampled answers", distillation.curve), ("Greedy answers", distillation.greedy_curve))
    return Chart(
        title="What training on the answers recovers",
        caption=f"0% is {distillation.student} as it is, and 100% is this model.",
        x_label="Tokens of prompts and answers",
        y_label="Recovery",
        series=tuple(series(label, curve) for label, curve in curves if curve),
        marks=(ReferenceLine(label="A copy", at=HALF, axis="y"),),
        categories=tuple(f"{tokens:,}" for tokens in quotas),
        percent=True,
    )
