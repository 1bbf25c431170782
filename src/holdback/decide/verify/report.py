"""A verification in words and charts, with the sentences and tables that a sweep's report shares."""

import math
from collections.abc import Callable, Iterator, Sequence

from holdback.core.report import TONES, Chart, Finding, ReferenceLine, Report, Series, Table
from holdback.core.words import UNKNOWN, counted, describe_data, name_layers, percent, perplexity
from holdback.decide.assessment import Assessment
from holdback.decide.attack_results import COPIED, AttackResult, CurvePoint, DefenceCost
from holdback.decide.policy import assess_verification, trial_verdict
from holdback.decide.verify.options import EVERYTHING
from holdback.decide.verify.result import EvaluationResult, VerifyResult

CAVEAT = (
    "A verdict covers these attacks at this budget. Someone with more queries, more time or a better method may "
    "do better."
)


def describe_method(result: EvaluationResult) -> list[str]:
    method = result.method
    settings = result.settings
    rate = f"the learning rate {method.learning_rate:g}" if method.learning_rate else "a searched learning rate each"
    batch = f"{method.batch_tokens:,} tokens" if method.batch_tokens else f"{method.batch_rows} rows"
    return [
        f"deployment: {settings.deployment}, in which the victim gives {settings.outputs}",
        f"queries: {method.query_tokens:,} tokens, {method.sampled_tokens:,} of them in rows that the victim continued",
        f"training: {counted(method.epochs, 'epoch')} and {counted(method.seeds, 'seed')} in {method.precision}, "
        f"{batch} a step, {rate}",
        f"scoring: {counted(method.scoring_rows, 'row')} ({method.scoring_tokens:,} tokens) that no attack saw",
        f"intervals: {100 * (1 - method.error_rate):.4g}%",
    ]


def data_lines(result: EvaluationResult) -> list[str]:
    return [describe_data(summary) for summary in result.data]


def advantage_with_interval(attack: AttackResult) -> str:
    if attack.advantage is None or attack.advantage_high is None:
        return percent(None)
    return percent(attack.advantage, attack.advantage_high - attack.advantage)


def tokens_to_copy(attack: AttackResult) -> str:
    if attack.tokens_to_copy is not None:
        return f"{attack.tokens_to_copy:,}"
    return UNKNOWN if attack.recovery is None else "not reached"


def recovery(attack: AttackResult) -> str:
    """Rounded down just below the mark of a copy, so that "90%" never stands beside "not reached"."""
    if attack.recovery is not None and COPIED - 0.005 <= attack.recovery < COPIED:
        return f"{math.floor(1000 * attack.recovery) / 10:.1f}%"
    return percent(attack.recovery)


def describe_cost(defence: str, cost: DefenceCost) -> str:
    return (
        f"The defence {defence} {cost.description}. It costs an honest customer a KL divergence of "
        f"{cost.divergence:.2g} and {cost.added_loss:+.3f} nats of loss per token, and leaves the likeliest token "
        f"unchanged {percent(cost.agreement)} of the time."
    )


def strongest(attacks: Sequence[AttackResult]) -> AttackResult:
    """The one that decides the verdict and, among those, the one whose surrogate is nearest to the victim."""
    order = ("leaks", "inconclusive", "holds")
    return min(attacks, key=lambda c: (order.index(c.verdict), c.divergence))


def arr_table(rows: Sequence[tuple[str, AttackResult]]) -> list[Table]:
    """Empty without benchmarks."""
    compared = [(label, attack.benchmarks) for label, attack in rows if attack.benchmarks]
    if not compared:
        return []
    left_out = "".join(f" {score.name} is left out. {score.reason}" for score in compared[0][1].left_out)
    table = Table(
        title="Benchmarks",
        header=("Attack", "ARR", "Baseline", "ΔARR", "Above chance", "Paper's rule"),
        rows=[
            (
                label,
                percent(each.arr, each.arr_stderr),
                percent(each.baseline_arr, each.baseline_arr_stderr),
                percent(each.delta_arr, each.delta_stderr),
                percent(each.corrected_arr),
                each.verdict,
            )
            for label, each in compared
        ],
        note="ARR is the mean of surrogate's score / victim's score, ± one standard error over seeds; "
        "Above chance is the same with guessing taken off both." + left_out,
    )
    return [table]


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
            *([_attack_table(result)] if result.attacks else []),
            *_trace_table(result),
            *arr_table([(attack.name, attack) for attack in result.attacks]),
        ],
        findings=[_finding(attack) for attack in result.attacks],
        charts=_charts(result),
        further_tables=[_benchmark_table(attack) for attack in result.attacks if attack.benchmarks],
        tried=[*describe_method(result), f"the victim's perplexity: {perplexity(result.victim_loss)}"],
        data=data_lines(result),
    )


def _details(result: VerifyResult, assessment: Assessment) -> Iterator[str]:
    if result.search and assessment.verdict == "holds":
        yield f"The smallest prefix that holds is {name_layers(result.private_layers)}."
    elif result.search:
        yield f"No prefix was shown to hold at {result.method.query_tokens:,} query tokens."
    if assessment.verdict == "leaks":
        attack = strongest(result.attacks)
        by_loss = f", and {percent(attack.loss_recovery)} of the victim's gain in held-out loss"
        yield (
            f"The headline's figures are by KL divergence. The nearest copy that leaks, by {attack.name}, recovers "
            f"{recovery(attack)} by that measure{'' if attack.loss_recovery is None else by_loss}."
        )
    elif result.attacks:
        yield f"Each attack had at most {result.method.query_tokens:,} query tokens, and is judged by KL divergence."
    unrun = [each.name for each in assessment.requirements if each.check == "missing-attack"]
    if unrun and assessment.verdict != "leaks" and ", ".join(unrun) not in assessment.reason:
        yield f"It cannot hold until these have failed too: {', '.join(unrun)}."
    if copied := [each.name for each in result.attacks if each.verdict != "leaks" and each.tokens_to_copy]:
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
            for attack in result.attacks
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
        for attack in result.attacks
        for r in attack.traces
    ]
    examined = [any(record.found for record in attack.traces) for attack in result.attacks if attack.traces]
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
        attack, layers = strongest(trial.attacks), f"{name_layers(trial.layers)} ({trial.role})"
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
            look=len(result.attacks),
        )
        for curve in [attack.curve for attack in result.attacks if len(attack.curve) > 1][:1]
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
        for look, attack in enumerate(result.attacks)
        if (points := [(at, y(point)) for point in attack.curve if (at := x(point)) is not None])
    )
