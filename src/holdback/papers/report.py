"""A reproduction, in words."""

from collections import Counter

from holdback.core.report import Finding, Report, Table
from holdback.core.words import UNKNOWN, counted
from holdback.papers.result import Claim, ReproductionResult


def report_reproduce(result: ReproductionResult) -> Report:
    counts = Counter(claim.agreement for claim in result.claims)
    tested = counts["agrees"] + counts["disagrees"]
    headline = f"The measurements agree with {counts['agrees']} of {counted(tested, 'tested claim')}."
    untested = [f"Not tested: {counted(counts['not tested'], 'claim')}."] if counts["not tested"] else []
    return Report(
        title="Reproduction",
        subject=result.paper,
        tone="unsure" if counts["disagrees"] or not tested else "good",
        headline=headline if tested else "No claim was tested.",
        details=untested,
        caveat=result.scope,
        summary_tables=[_claim_table(result.claims)] if result.claims else [],
        findings=[_finding(claim) for claim in result.claims if claim.agreement == "disagrees"],
        charts=result.figures,
        further_tables=[Table(title=t.title, header=t.header, rows=t.rows, note=t.note) for t in result.tables],
        tried=[
            *(
                f"{claim.statement}: {claim.note}"
                for claim in result.claims
                if claim.note and claim.agreement != "disagrees"
            ),
            *(f"{model.name}, in {model.dtype} on {model.device}" for model in result.models),
        ],
    )


def _claim_table(claims: tuple[Claim, ...]) -> Table:
    return Table(
        title="The claims",
        header=("Claim", "Paper", "Measured", "Result"),
        rows=[(claim.statement, claim.paper, claim.measured or UNKNOWN, claim.agreement) for claim in claims],
    )


def _finding(claim: Claim) -> Finding:
    evidence = [f"The paper: {claim.paper}. Measured: {claim.measured}.", *([claim.note] if claim.note else [])]
    return Finding(title=f"Disagrees: {claim.statement}", tone="unsure", evidence=evidence)
