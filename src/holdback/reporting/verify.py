"""A verification, in words and charts."""

from collections.abc import Callable, Iterator

from holdback.policy import assess_verification, trial_verdict
from holdback.reporting.attacks import (
    CAVEAT,
    advantage_with_interval,
    arr_table,
    data_lines,
    describe_cost,
    describe_method,
    recovery,
    strongest,
    tokens_to_copy,
)
from holdback.reporting.report import TONES, Finding, Report, Table
from holdback.results.assessment import Assessment
from holdback.results.attacks import COPIED, AttackResult, CurvePoint
from holdback.results.chart import Chart, ReferenceLine, Series
from holdback.results.formats import counted, percent, perplexity
from holdback.results.layers import name_layers
from holdback.results.verify import VerifyResult
from holdback.settings.verify import EVERYTHING

Measure = Callable[[CurvePoint], float | None]


def report_verify(result: VerifyResult) -> Report:
    assessment = assess_verification(result)
    return Report(
        title="Verification",
        subject=result.model.name,
        tone=TONES[assessment.verdict],
        headline=assessment.reason,
        details=list(_details(result, assessment)),
        caveat=CAVEAT,
        model=result.model,
        private_layers=None if result.settings.private == EVERYTHING else result.private_layers,
        summary_tables=[
            *([_search_table(result)] if result.search else []),
            *([_attack_table(result)] if result.copiers else []),
            *_trace_table(result),
            *arr_table([(attack.name, attack) for attack in result.copiers]),
        ],
        findings=[_finding(attack) for attack in result.copiers],
        charts=_charts(result),
        further_tables=[_benchmark_table(attack) for attack in result.copiers if attack.benchmarks],
        tried=[*describe_method(result, result.settings), f"the victim's perplexity: {perplexity(result.victim_loss)}"],
        data=data_lines(result),
    )


def _details(result: VerifyResult, assessment: Assessment) -> Iterator[str]:
    if result.search and assessment.verdict == "holds":
        yield f"The smallest prefix that holds is {name_layers(result.private_layers)}."
    elif result.search:
        yield f"No prefix was shown to hold at {result.method.query_tokens:,} query tokens."
    if assessment.verdict == "leaks":
        attack = strongest(result.copiers)
        by_loss = f", and {percent(attack.loss_recovery)} of the victim's gain in held-out loss"
        yield (
            f"The headline's figures are by KL divergence. The nearest copy that leaks, by {attack.name}, recovers "
            f"{recovery(attack)} by that measure{'' if attack.loss_recovery is None else by_loss}."
        )
    elif result.copiers:
        yield f"Each attack had at most {result.method.query_tokens:,} query tokens, and is judged by KL divergence."
    unrun = [each.name for each in assessment.requirements if each.check == "missing-attack"]
    if unrun and assessment.verdict != "leaks" and ", ".join(unrun) not in assessment.reason:
        yield f"It cannot hold until these have failed too: {', '.join(unrun)}."
    if copied := [each.name for each in result.copiers if each.verdict != "leaks" and each.tokens_to_copy]:
        yield f"Whatever publishing added, this budget is enough for {copied[0]} to recover 90% of its gap."
    if (equality := result.base_equality) and any(each.name == "base-equality" for each in assessment.requirements):
        yield (
            f"The model is hardened: all {equality.tensors:,} published tensors are those of {equality.base}, so an "
            "outsider gains nothing. A customer of a split can still copy it, from what the private layers hand on."
        )
    if result.defence and result.defence_cost:
        yield describe_cost(result.defence, result.defence_cost)


def _attack_table(result: VerifyResult) -> Table:
    return Table(
        title="The attacks",
        header=("Attack", "Verdict", "Recovery", "Of the loss", "Advantage", "Tokens to 90%"),
        rows=[
            (
                attack.name,
                attack.verdict,
                recovery(attack) + ("↑" if attack.still_improving else ""),
                percent(attack.loss_recovery),
                advantage_with_interval(attack),
                tokens_to_copy(attack),
            )
            for attack in result.copiers
        ],
        note="Recovery is the share of the KL divergence "
        "from an attack's start to the victim that it closes, and ↑ marks one that was still improving. Of the loss is "
        "the same share of the victim's gain in held-out loss. Advantage, with its interval, is the share that it "
        "closes of the divergence left by the same effort with nothing published; "
        f"above ε = {result.settings.epsilon:g} it is a leak.",
    )


def _trace_table(result: VerifyResult) -> list[Table]:
    """Empty unless the defence examined the copies."""
    rows = [
        (
            attack.name,
            recovery(attack),
            str(r.seed),
            r.test,
            "yes" if r.found else "no",
            f"{r.z:.1f}",
            f"{r.p_value:.1g}",
        )
        for attack in result.copiers
        for r in attack.traces
    ]
    examined = [any(record.found for record in attack.traces) for attack in result.copiers if attack.traces]
    note = f"The mark was found in the copies of {sum(examined)} of {counted(len(examined), 'attack')}."
    header = ("Attack", "Recovery", "Seed", "Test", "Traced", "z", "p-value")
    return [Table(title="Which copies can be traced", header=header, rows=rows, note=note)] if rows else []


def _finding(attack: AttackResult) -> Finding:
    evidence = [f"It has the published weights and {attack.given}.", *attack.notes]
    if attack.curve:
        end = attack.curve[-1]
        training = f"{end.flops:.1e} FLOPs at the learning rate {attack.learning_rate or 0:.1g}"
        evidence.append(
            f"It spent {training if end.flops else 'nothing'} on training, and ended at a KL divergence of "
            f"{end.divergence:.3g} and a perplexity of {perplexity(end.loss)}, with the victim's likeliest token "
            f"{percent(end.agreement)} of the time. The "
            f"baseline ({attack.baseline or f'from {attack.start}'}) ended at {end.baseline_divergence:.3g} and a "
            f"perplexity of {perplexity(end.baseline_loss)}."
        )
    if attack.tokens_to_copy is not None:
        evidence.append(
            f"90% recovery took {attack.tokens_to_copy:,} query tokens and {attack.flops_to_copy:.1e} FLOPs."
        )
    if attack.replicas:
        evidence.append(f"Saved in the run folder: {', '.join(attack.replicas)}.")
    verdict = f"{attack.verdict}, {attack.check}" if attack.check else attack.verdict
    return Finding(title=f"{attack.name} ({verdict}): {attack.reason}", tone=TONES[attack.verdict], evidence=evidence)


def _search_table(result: VerifyResult) -> Table:
    rows: list[tuple[str, ...]] = []
    for trial in result.search:
        attack, layers = strongest(trial.copiers), f"{name_layers(trial.layers)} ({trial.role})"
        verdict = trial_verdict(result, trial)
        rows.append((layers, verdict, attack.name, recovery(attack), advantage_with_interval(attack)))
    return Table(
        title="The search",
        header=("Private", "Verdict", "Decided by", "Recovery", "Advantage"),
        rows=rows,
        note="Once an attack leaks, the others are not run against that set.",
    )


def _benchmark_table(attack: AttackResult) -> Table:
    assert attack.benchmarks is not None
    scores = [
        (
            s.name,
            *map(percent, (s.victim, s.replica, s.baseline)),
            percent(s.ratio, s.ratio_stderr),
            percent(s.corrected_ratio),
        )
        for s in attack.benchmarks.scores
    ]
    groups = [
        (f"{g.name} (group)", "", "", "", percent(g.arr), percent(g.corrected_arr)) for g in attack.benchmarks.groups
    ]
    return Table(
        title=f"Benchmark scores of {attack.name}",
        header=("Score", "Victim", "Surrogate", "Baseline", "Ratio", "Above chance"),
        rows=[*scores, *groups],
    )


def _charts(result: VerifyResult) -> list[Chart]:
    def against_queries(title: str, caption: str, y_label: str, y: Measure, *lines: ReferenceLine) -> Chart:
        series = _curves(result, lambda point: point.query_tokens, y)
        return Chart(
            title=title,
            caption=caption,
            x_label="Query tokens",
            y_label=y_label,
            series=series,
            marks=lines,
            percent=True,
        )

    copied = ReferenceLine(label="90%", at=COPIED, axis="y")
    epsilon = ReferenceLine(label="ε", at=result.settings.epsilon, axis="y")
    baselines = (
        Series(
            label="Nothing published",
            x=tuple(point.query_tokens for point in curve),
            y=tuple(point.baseline_loss for point in curve),
            style="dashed",
            look=len(result.copiers),
        )
        for curve in [attack.curve for attack in result.copiers if len(attack.curve) > 1][:1]
    )
    return [
        against_queries(
            "Recovery against queries",
            "Each point is the best surrogate so far.",
            "Recovery",
            lambda p: p.recovery,
            copied,
        ),
        against_queries(
            "Share of the gain in loss",
            "Of the victim's gain in held-out loss over the attack's start.",
            "Share",
            lambda point: point.loss_recovery,
        ),
        Chart(
            title="Recovery against arithmetic",
            caption="Training alone, without the search for a learning rate.",
            x_label="FLOPs",
            y_label="Recovery",
            series=_curves(result, lambda point: point.flops or None, lambda point: point.recovery),
            marks=(copied,),
            log_x=True,
            percent=True,
        ),
        against_queries(
            "Advantage",
            "What publishing the layers gave away. Values below −100% are cut off.",
            "Advantage",
            lambda point: point.advantage,
            epsilon,
        ),
        Chart(
            title="Loss",
            caption="On text that no attack saw.",
            x_label="Query tokens",
            y_label="Loss (nats per token)",
            series=(*_curves(result, lambda point: point.query_tokens, lambda point: point.loss), *baselines),
            marks=(ReferenceLine(label="The victim", at=result.victim_loss, axis="y"),),
        ),
        against_queries(
            "Agreement",
            "How often a surrogate's likeliest next token is the victim's.",
            "Top-1 agreement",
            lambda point: point.agreement,
        ),
    ]


def _curves(result: VerifyResult, x: Measure, y: Measure) -> tuple[Series, ...]:
    return tuple(
        Series(label=attack.name, x=tuple(at for at, _ in points), y=tuple(value for _, value in points), look=look)
        for look, attack in enumerate(result.copiers)
        if (points := [(at, y(point)) for point in attack.curve if (at := x(point)) is not None])
    )
