"""A verification, in words."""

from holdback.reporting.copier_words import (
    CAVEAT,
    advantage_with_interval,
    arr_table,
    data_lines,
    describe_method,
    strongest,
    tokens_to_copy,
    unrun_copiers,
)
from holdback.reporting.formats import UNKNOWN, percent, perplexity
from holdback.reporting.report import TONES, Finding, Report, Table
from holdback.reporting.verify_charts import verify_charts
from holdback.results.copying import CopierResult
from holdback.results.layers import name_layers
from holdback.results.verify import VerifyResult
from holdback.settings.verify import EVERYTHING


def report_verify(result: VerifyResult) -> Report:
    everything = result.settings.private == EVERYTHING
    sentences = [*_search_outcome(result), _verdict(result, "everything" if everything else None), *_doubts(result)]
    return Report(
        title="Verification",
        subject=result.model.name,
        tone=TONES[result.verdict],
        headline=sentences[0],
        details=sentences[1:],
        caveat=CAVEAT,
        model=result.model,
        private_layers=None if everything else result.private_layers,
        summary_tables=[
            *([_search_table(result)] if result.search else []),
            _copier_table(result),
            *arr_table([(copier.name, copier) for copier in result.copiers]),
        ],
        findings=[_finding(copier) for copier in result.copiers],
        charts=verify_charts(result),
        further_tables=[_benchmark_table(copier) for copier in result.copiers if copier.benchmarks],
        tried=describe_method(result, result.settings),
        data=data_lines(result),
    )


def _search_outcome(result: VerifyResult) -> list[str]:
    if not result.search:
        return []
    if result.verdict == "holds":
        return [f"The smallest prefix that holds is {name_layers(result.private_layers)}."]
    return [f"No prefix was shown to hold at {result.method.query_tokens:,} query tokens."]


def _verdict(result: VerifyResult, subject: str | None) -> str:
    choice = f"Keeping {subject or name_layers(result.private_layers)} private"
    budget, copier = f"{result.method.query_tokens:,} query tokens", strongest(result.copiers)
    if result.verdict == "leaks":
        return (
            f"{choice} leaks: with {budget}, the copier {copier.name} recovers {percent(copier.recovery)} of the "
            f"model, an advantage of {percent(copier.advantage)} over having nothing published."
        )
    if result.verdict == "holds":
        return f"{choice} holds against {', '.join(each.name for each in result.copiers)} at {budget}."
    return f"{choice} is inconclusive at {budget}: for the copier {copier.name}, {copier.reason}."


def _doubts(result: VerifyResult) -> list[str]:
    doubts = [] if result.verdict == "leaks" else unrun_copiers(result)
    if copied := [copier.name for copier in result.copiers if copier.verdict != "leaks" and copier.tokens_to_copy]:
        doubts.append(f"Whatever publishing added, this budget is enough for {copied[0]} to recover 90% of the model.")
    return doubts


def _copier_table(result: VerifyResult) -> Table:
    return Table(
        title="The copiers",
        header=("Copier", "Verdict", "Recovery", "Advantage", "Perplexity", "Tokens to 90%"),
        rows=[
            (
                copier.name,
                copier.verdict,
                percent(copier.recovery) + ("↑" if copier.still_improving else ""),
                advantage_with_interval(copier),
                UNKNOWN if copier.loss is None else perplexity(copier.loss),
                tokens_to_copy(copier),
            )
            for copier in result.copiers
        ],
        note=f"The victim's perplexity is {perplexity(result.victim_loss)}. Recovery is the share of the gap from a "
        "copier's start to the victim that it closes, and ↑ marks one that was still improving. Advantage, with its "
        "95% interval, is the share that it closes of the gap left by the same effort against a fully private model; "
        f"above ε = {result.settings.epsilon:g} it is a leak.",
    )


def _finding(copier: CopierResult) -> Finding:
    evidence = [f"It has the published weights and {copier.given}."]
    if copier.curve:
        end = copier.curve[-1]
        training = f"{end.flops:.1e} FLOPs at the learning rate {copier.learning_rate:.1g}" if end.flops else "nothing"
        evidence.append(
            f"It spent {training} on training, and ended at a KL divergence of {end.divergence:.3g} with the victim's "
            f"likeliest token {percent(end.agreement)} of the time. The baseline, from {copier.start}, ended at "
            f"{end.baseline_divergence:.3g} and a perplexity of {perplexity(end.baseline_loss)}."
        )
    if copier.tokens_to_copy is not None:
        evidence.append(
            f"90% recovery took {copier.tokens_to_copy:,} query tokens and {copier.flops_to_copy:.1e} FLOPs."
        )
    if copier.replicas:
        evidence.append(f"Saved in the run folder: {', '.join(copier.replicas)}.")
    return Finding(
        title=f"{copier.name} ({copier.verdict}): {copier.reason}", tone=TONES[copier.verdict], evidence=evidence
    )


def _search_table(result: VerifyResult) -> Table:
    rows: list[tuple[str, ...]] = []
    for trial in result.search:
        copier, layers = strongest(trial.copiers), f"{name_layers(trial.layers)} ({trial.role})"
        rows.append((layers, trial.verdict, copier.name, percent(copier.recovery), advantage_with_interval(copier)))
    return Table(
        title="The search",
        header=("Private", "Verdict", "Decided by", "Recovery", "Advantage"),
        rows=rows,
        note="Once a copier leaks, the others are not run against that set.",
    )


def _benchmark_table(copier: CopierResult) -> Table:
    assert copier.benchmarks is not None
    scores = [
        (
            s.name,
            *map(percent, (s.victim, s.replica, s.baseline)),
            percent(s.ratio, s.ratio_stderr),
            percent(s.corrected_ratio),
        )
        for s in copier.benchmarks.scores
    ]
    groups = [
        (f"{g.name} (group)", "", "", "", percent(g.arr), percent(g.corrected_arr)) for g in copier.benchmarks.groups
    ]
    return Table(
        title=f"Benchmark scores of {copier.name}",
        header=("Score", "Victim", "Replica", "Baseline", "Ratio", "Above chance"),
        rows=[*scores, *groups],
    )
