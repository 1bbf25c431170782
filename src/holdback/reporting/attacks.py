"""The sentences and tables that the reports of `verify` and `sweep` share."""

import math
from collections.abc import Sequence

from holdback.reporting.report import Table
from holdback.results.attacks import COPIED, AttackResult, DefenceCost
from holdback.results.formats import UNKNOWN, counted, describe_data, percent
from holdback.results.verify import EvaluationResult
from holdback.settings.verify import AttackSettings

CAVEAT = (
    "A verdict covers these attacks at this budget. Someone with more queries, more time or a better method may "
    "do better."
)


def describe_method(result: EvaluationResult, settings: AttackSettings) -> list[str]:
    method = result.method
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
