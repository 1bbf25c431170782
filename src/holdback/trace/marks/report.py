"""What `mark` did."""

from holdback.core.options import command_line
from holdback.core.report import Report, Table
from holdback.core.words import counted, describe_data
from holdback.trace.marks.result import MarkResult, TextMarkResult


def report_mark(result: MarkResult) -> Report:
    figures = [
        ("KL from the unmarked model", f"{result.divergence:.2g}, of a budget of {result.settings.kl:g}"),
        ("Size of the mark", f"{result.strength:.2%} of each matrix's RMS"),
        ("Marked weights", f"{result.marked_parameters:,} of {result.model.parameters:,}"),
        ("z of the written files", f"{result.z:,.0f}; 6 is p = 1e-9"),
    ]
    settings = result.settings
    return Report(
        title="Mark",
        subject=result.model.name,
        tone="neutral",
        headline=f"Marked for {result.customer}. Hand over {result.folder}/ alone.",
        details=[
            "Keep the unmarked model, your secret and the customer's name: finding the mark takes all three.",
            "Give out no unmarked copy, since its difference from this one is the mark.",
        ],
        command=command_line(
            "match",
            settings.model,
            "SUSPECT",
            base=tuple(settings.base),
            keys=settings.keys or None,
            customer=result.customer,
        ),
        caveat="A mark traces a copy and does not prevent one. A customer who has the public base can put back the "
        "matrices that your tuning left alone, and the mark stays in the others. A LoRA's mark was still found after "
        "the copy had been cut back to the LoRA's rank; that was measured on another model.",
        model=result.model,
        summary_tables=[Table(title="The mark", header=("Figure", "Value"), rows=figures)],
        tried=[f"The KL was measured on {counted(result.scored_tokens, 'token')}, in the saved precision"],
        data=[describe_data(summary) for summary in result.data],
    )


def report_text_mark(result: TextMarkResult) -> Report:
    figures = [
        ("KL from the unmarked model", f"{result.divergence:.2g}, of a budget of {result.settings.kl:g}"),
        (f"The largest KL of {counted(result.tried_keys, 'key')}", f"{result.largest_divergence:.2g}"),
        ("Marked tokens", f"{result.marked_tokens:,}"),
        ("Limit on each bias", f"±{result.cap:g}"),
    ]
    settings = result.settings
    return Report(
        title="Text mark",
        subject=result.model.name,
        tone="neutral",
        headline=f"Wrote {result.file}. Give this folder to the guard as --mark, and it marks each key's answers.",
        details=[
            "The file holds no secret, and serves all customers.",
            "Keep the model, your secret and each customer's name: finding a mark takes all three.",
        ],
        command=command_line(
            "match", settings.model, "SUSPECT", base=tuple(settings.base), data=tuple(settings.data), keys="keys.toml"
        ),
        caveat="A mark traces a copy and does not prevent one. Someone who knows the method can weaken or remove it; "
        "docs/figures.md says what that cost them on another model.",
        model=result.model,
        summary_tables=[Table(title="The mark", header=("Figure", "Value"), rows=figures)],
        tried=[f"The KL was measured on {counted(result.scored_tokens, 'token')} of the model's own answers"],
        data=[describe_data(summary) for summary in result.data],
    )
