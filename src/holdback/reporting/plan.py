"""A plan, for someone who signs off a release: the decision first, and the method below."""

import itertools
from collections.abc import Iterator, Sequence

from holdback import policy
from holdback.reporting.report import Report, Table, Tone
from holdback.results.chart import Chart, ReferenceLine, Series
from holdback.results.formats import counted, describe_data, number, percent, perplexity
from holdback.results.layers import name_layers
from holdback.results.plan import DeploymentOutlook, PlanAttack, PlanResult, Score

CAVEAT = (
    "Nothing in software stops a customer who has all the weights, and a split sends every token to the owner. "
    "A plan can find a leak, but it is not a proof that the model cannot be copied: `holdback check` gives the verdict."
)


def report_plan(result: PlanResult) -> Report:
    advice, leak = result.recommendation, _leak(result)
    sentences = [
        *_missing_base(result),
        *([advice.advice] if advice else []),
        *([_warning(result, leak)] if leak else []),
        *([advice.reason] if advice else []),
        *(f"Beside {each.name}, {each.summary}." for each in result.bases if each.alignment != "same"),
        *_choice(result),
    ]
    tone: Tone = "bad" if leak else "neutral" if result.hardened_layers else "unsure"
    attacks = [*result.copiers, *filter(None, [result.boundary_fit])]
    return Report(
        title="Plan",
        subject=result.model.name,
        model=result.model,
        tone=tone,
        headline=sentences[0],
        details=sentences[1:],
        command=advice.command if advice else "",
        then=advice.then if advice else (),
        caveat=CAVEAT,
        private_layers=result.deployed_layers,
        summary_tables=[
            *([_deployment_table(result)] if result.deployments else []),
            *([_attack_table(result, attacks)] if attacks else []),
        ],
        charts=[*([_base_chart(result)] if result.base_curve else []), _score_chart(result)],
        further_tables=[
            *([_reason_table(result)] if result.deployments else []),
            *([_curve_table(result)] if result.base_curve else []),
            _score_table(result),
            _choice_table(result),
        ],
        tried=list(_tried(result, attacks)),
        data=[describe_data(summary) for summary in result.data],
    )


def _missing_base(result: PlanResult) -> Iterator[str]:
    status = policy.base_status(result)
    hidden = "the cheapest attack, borrowing the private layers from it, was not tried"
    if status == "unknown":
        yield f"No public base is known for this model, so {hidden}."
        yield (
            "For a fine-tune that attack usually recovers most of the model with no query. "
            "Name the base with `--base`, or state with `--no-base` that there is none."
        )
    elif status == "named" and not result.relative:
        yield f"This model has a public base that was not used, so {hidden}."


def _leak(result: PlanResult) -> PlanAttack | None:
    """The cheapest of the attacks that the policy takes for a leak."""
    layers = result.deployed_layers or tuple(range(result.model.depth))
    for deployment in ("hosted",) if result.hardened_layers else ("hosted", "split"):
        threat = policy.ThreatModel(deployment=policy.deployment_named(deployment), private_layers=layers)
        names = {each.name for each in policy.assess(threat, [result]).requirements if each.verdict == "leaks"}
        if leaks := [
            each for each in result.attacks if each.name in names and set(layers) <= set(each.layers or layers)
        ]:
            return max(leaks, key=lambda each: each.recovery or 0)
    return None


def _warning(result: PlanResult, attack: PlanAttack) -> str:
    cost = f"{attack.query_tokens:,} query tokens" if attack.query_tokens else "no query and no training"
    what = "what this model adds to its base" if attack.base else "this model"
    return f"Someone who {_method(result, attack)} recovers {percent(attack.recovery)} of {what}, with {cost}."


def _method(result: PlanResult, attack: PlanAttack) -> str:
    layers, base = name_layers(attack.layers or result.private_layers or ()), attack.base or result.relative
    if attack.query_tokens:
        trained = name_layers(attack.trained_layers or attack.layers)
        return f"starts from {attack.base or 'random weights'} and fits {trained} to a split's hidden states"
    methods = {"skip": f"skips {layers}", **dict.fromkeys(("relative", "align"), f"borrows {layers} from {base}")}
    return methods.get(attack.name, f"runs the attack {attack.name} on {layers}")


def _choice(result: PlanResult) -> Iterator[str]:
    if result.hardened_layers:
        yield "A customer of a split could still copy the private layers from their hidden states."
    elif result.decision == "uninformative":
        yield (
            "The resilience score cannot choose: at this ε the model passes the threshold with no layer private. "
            "Check that the model is trained and that the data suits it, or lower `--epsilon`."
        )
    elif result.private_layers is None:
        yield "No prefix of layers reaches the resilience score's threshold."
    else:
        picked = f"The score picks {name_layers(result.private_layers)} to keep private"
        picked += f" ({percent(result.private_share)} of the parameters)"
        if result.decision == "clear":
            yield f"{picked}. That is EX-Priv's rule, which predicts only an attacker who trains from random layers."
        else:
            clear = name_layers(result.clear_layers) if result.clear_layers else "none"
            yield (
                f"{picked}, but it is too close to call; more `--data`, `--samples` or `--seeds` may settle it. "
                f"The smallest prefix that clearly passes is {clear}."
            )


def _tried(result: PlanResult, attacks: Sequence[PlanAttack]) -> Iterator[str]:
    for attack in attacks:
        yield f"{attack.name}: {_method(result, attack)}; scored on {counted(attack.rows, 'row')}"
    yield from (f"alignment with {each.name}: {each.summary}" for each in result.bases)
    rows = f"{counted(result.rows_read, 'row')} ({result.tokens_read:,} tokens)"
    sets, seeds = counted(len(result.scores), "set"), counted(result.settings.seeds, "seed")
    yield f"resilience score: {sets} of layers, {seeds}, up to {rows}"


def _deployment_table(result: PlanResult) -> Table:
    layers = name_layers(result.deployed_layers) if result.deployed_layers else "every layer"
    return Table(
        title="The four ways to ship it as it is",
        header=("Deployment", "Verdict", "Who can copy it", "At what cost"),
        rows=[(each.name, each.verdict, each.who, each.cost + _evidence(each)) for each in result.deployments],
        note="A customer gets all weights (whole), the later layers and the private layers' hidden states (split), "
        f"the later layers and answers (hosted), or answers alone (api). Split and hosted keep {layers} private. "
        "A measured cost is an upper bound: a better attack may pay less.",
        prose=True,
    )


def _evidence(outlook: DeploymentOutlook) -> str:
    return " (measured)" if outlook.measured else "" if outlook.verdict == "leaks" else " (still to be checked)"


def _reason_table(result: PlanResult) -> Table:
    return Table(
        title="Why each verdict",
        header=("Deployment", "Reason"),
        rows=[(each.name, each.reason) for each in result.deployments],
        prose=True,
    )


def _measures(attack: PlanAttack) -> tuple[str, str, str]:
    gain = percent(attack.loss_recovery, attack.loss_recovery_stderr)
    return percent(attack.recovery, attack.stderr), gain, perplexity(attack.loss)


def _attack_table(result: PlanResult, attacks: Sequence[PlanAttack]) -> Table:
    origins = {
        each.start: f"{each.start} ({perplexity(each.start_loss)})"
        + (", which already matches the model" if each.recovery is None else "")
        for each in attacks
    }
    by_start = {start: dict.fromkeys(each.name for each in attacks if each.start == start) for start in origins}
    return Table(
        title="The attacks that were measured",
        header=("Attack", "Query tokens", "Recovery", "Gain in loss", "Perplexity"),
        rows=[
            (
                f"{each.name} ({each.base})" if each.base and len(result.bases) > 1 else each.name,
                f"{each.query_tokens:,}",
                *_measures(each),
            )
            for each in attacks
        ],
        note="Recovery, which the headline uses, is the share of the KL divergence from the attack's start to the "
        "model that it closes. Gain in loss is the same for the held-out loss, where the model has a gain. "
        f"The model's own perplexity is {perplexity(attacks[0].victim_loss)}; "
        + "; ".join(f"the start of {' and '.join(by_start[start])} is {text}" for start, text in origins.items())
        + ".",
    )


def _curve_table(result: PlanResult) -> Table:
    return Table(
        title="Borrowing from the base",
        header=("Private", "Parameters", "Recovery", "Gain in loss", "Perplexity"),
        rows=[
            (name_layers(each.layers), percent(result.model.share_of(each.layers)), *_measures(each))
            for each in result.base_curve
        ],
    )


def _score_table(result: PlanResult) -> Table:
    rows: list[tuple[str, ...]] = [("None: the model itself", number(result.victim_loss), "")]
    rows += [(name_layers(each.layers), number(each.mean, each.stderr), f"{each.rows:,}") for each in result.scores]
    rows.append(("All: a fresh model", number(result.full_score, result.full_stderr), f"{result.rows_read:,}"))
    return Table(
        title="The resilience score",
        header=("Random layers", "Loss", "Rows"),
        rows=rows,
        note="Mean loss in nats per token, ± one standard error over rows and seeds. The score picks the smallest "
        f"prefix that reaches {number(result.threshold)}, the threshold at ε = {result.settings.epsilon:g}.",
    )


def _choice_table(result: PlanResult) -> Table:
    rows: list[tuple[str, ...]] = []
    for (layers, clear), group in itertools.groupby(result.choices, lambda c: (c.private_layers, c.clear)):
        first, *rest = (f"{choice.epsilon:g}" for choice in group)
        chosen = name_layers(layers) if layers else "no prefix passes"
        share = percent(result.model.share_of(layers) if layers else None)
        rows.append((f"{first} to {rest[-1]}" if rest else first, chosen + ("" if clear else " (close)"), share))
    return Table(title="The score's choice at each ε", header=("ε", "Private", "Parameters"), rows=rows)


def _base_chart(result: PlanResult) -> Chart:
    curve, lengths = result.base_curve, tuple(len(each.layers) for each in result.base_curve)
    series = [
        Series(
            label="Recovery (KL)",
            x=lengths,
            y=tuple(each.recovery for each in curve),
            errors=tuple(each.stderr or 0 for each in curve),
        )
    ]
    if sum(each.loss_recovery is not None for each in curve) > 1:
        series.append(
            Series(label="Gain in loss", x=lengths, y=tuple(each.loss_recovery for each in curve), style="dashed")
        )
    return Chart(
        title="What borrowing from the public base recovers, with no query",
        caption="The base's layers stand in for the private ones. 0% is the base itself, and 100% is this model.",
        x_label=f"Private layers, of {result.model.depth}",
        y_label="Share of the fine-tune",
        series=tuple(series),
        marks=(ReferenceLine(label="Tolerance", at=min(result.settings.epsilon, policy.LOOSEST_EPSILON), axis="y"),),
        percent=True,
    )


def _score_chart(result: PlanResult) -> Chart:
    def series(label: str, scores: Sequence[Score]) -> Series:
        x, y = tuple(each.layers[-1] for each in scores), tuple(each.mean for each in scores)
        return Series(label=label, x=x, y=y, errors=tuple(each.stderr or 0 for each in scores))

    caption = "The loss when layers are drawn at random. The smallest prefix at or above the threshold is chosen."
    drawn = [series("Layers 0 to n random", [score for score in result.scores if score.is_prefix])]
    if result.settings.curve:
        drawn.append(series("Layer n alone random", [score for score in result.scores if len(score.layers) == 1]))
    else:
        caption += " Only the prefixes that the choice needed were scored; `--curve` scores them all."
    lines = {"Threshold": result.threshold, "Fresh model": result.full_score, "The model itself": result.victim_loss}
    return Chart(
        title="Resilience score",
        caption=caption,
        x_label="Layer n",
        y_label="Loss (nats per token)",
        series=tuple(drawn),
        marks=tuple(ReferenceLine(label=label, at=at, axis="y") for label, at in lines.items()),
    )
