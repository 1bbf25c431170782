"""The sentences and tables that the stories of `verify` and `sweep` share."""

from collections.abc import Sequence

from holdback.reporting.formats import UNKNOWN, counted, describe_data, percent
from holdback.reporting.report import Table
from holdback.results.copying import CopierResult, CopyResult
from holdback.results.verify import VerifyResult
from holdback.settings.verify import EVERYTHING, AttackSettings

CAVEAT = (
    "A verdict covers these copiers at this budget. Someone with more queries, more time or a better method may "
    "do better."
)


def describe_method(result: CopyResult, settings: AttackSettings) -> list[str]:
    method = result.method
    rate = f"the learning rate {method.learning_rate:g}" if method.learning_rate else "a searched learning rate each"
    batch = f"{method.batch_tokens:,} tokens" if method.batch_tokens else f"{method.batch_rows} rows"
    return [
        f"deployment: {settings.deployment}, in which the victim gives {settings.outputs}",
        f"queries: {method.query_tokens:,} tokens, {method.sampled_tokens:,} of them in rows that the victim continued",
        f"training: {counted(method.epochs, 'epoch')} and {counted(method.seeds, 'seed')} in {method.precision}, "
        f"{batch} a step, {rate}",
        f"scoring: {counted(method.scoring_rows, 'row')} ({method.scoring_tokens:,} tokens) that no copier saw",
    ]


def data_lines(result: CopyResult) -> list[str]:
    return [describe_data(summary) for summary in result.data]


def advantage_with_interval(copier: CopierResult) -> str:
    if copier.advantage is None or copier.advantage_high is None:
        return percent(None)
    return percent(copier.advantage, copier.advantage_high - copier.advantage)


def tokens_to_copy(copier: CopierResult) -> str:
    if copier.tokens_to_copy is not None:
        return f"{copier.tokens_to_copy:,}"
    return UNKNOWN if copier.recovery is None else "not reached"


def unrun_copiers(result: VerifyResult) -> list[str]:
    """A sentence for each strong kind of copier that the deployment allows and the run left out."""
    sentences, names = [], {copier.name for copier in result.copiers}
    if result.settings.private == EVERYTHING:
        return []
    if result.settings.deployment == "split" and "boundary" not in names:
        sentences.append(
            "A split deployment also allows the copier boundary, usually the strongest, which was not run."
        )
    if "finetune" not in names:
        sentences.append("The copier finetune, which any deployment allows, was not run.")
    if result.relative and not names & {"relative", "boundary-relative"}:
        sentences.append(f"No copier that starts from the public relative {result.relative} was run.")
    return sentences


def strongest(copiers: Sequence[CopierResult]) -> CopierResult:
    """The one that decides the verdict and, among those, the one whose replica is nearest to the victim."""
    order = ("leaks", "inconclusive", "holds")
    return min(copiers, key=lambda c: (order.index(c.verdict), c.divergence))


def arr_table(rows: Sequence[tuple[str, CopierResult]]) -> list[Table]:
    """Empty without benchmarks."""
    compared = [(label, copier.benchmarks) for label, copier in rows if copier.benchmarks]
    if not compared:
        return []
    left_out = "".join(f" {score.name} is left out. {score.reason}" for score in compared[0][1].left_out)
    table = Table(
        title="Benchmarks",
        header=("Copier", "ARR", "Baseline", "ΔARR", "Above chance", "Paper's rule"),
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
        note="ARR is the mean of replica's score / victim's score, ± one standard error over seeds; "
        "Above chance is the same with guessing taken off both." + left_out,
    )
    return [table]
