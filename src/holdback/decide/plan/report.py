"""A plan, for someone who signs off a release: the decision first, and the method below."""

import itertools
from collections.abc import Iterator, Sequence

from holdback.core.report import Chart, ReferenceLine, Report, Series, Table, Tone
from holdback.core.words import UNKNOWN, counted, name_layers, number, percent, perplexity
from holdback.decide.attack_results import LOOSEST_EPSILON
from holdback.decide.distillation.result import CHECKS
from holdback.decide.plan.decision import best_student, cheapest_leak
from holdback.decide.plan.needs_report import needs_table, steps_by_need
from holdback.decide.plan.result import DeploymentOutlook, PlanAttack, PlanResult, Score
from holdback.decide.policy_words import bought
from holdback.decide.price_report import dollars, price_chart, price_table

CAVEAT = (
    "Nothing in software stops a customer who has all the weights, and a split sends every token to the owner. "
    "A plan can find a leak, but it is not a proof that the model cannot be copied: `holdback check` gives the verdict."
)
_ATTACKS = {
    "skip": "leaves the private layers out",
    "align": "borrows the private layers from the base, after it has undone any disguise",
    "boundary": "fits new ones to the hidden states that a split sends",
    "boundary-relative": "borrows them and then fits them to the hidden states that a split sends",
}
_DEPLOYMENTS = {
    "whole": "whole: ships the weights",
    "split": "split: later layers and hidden states",
    "hosted": "hosted: later layers and answers",
    "api": "api: serves answers",
}
_DECISIONS = {"clear": "clear", "too close": "too close to call", "uninformative": "uninformative"}


def report_plan(result: PlanResult) -> Report:
    missing_base, leak = list(_missing_base(result)), _leak(result)
    advice = result.recommendation if result.recommendations else None
    sentences = [
        *missing_base,
        *([advice.advice, advice.reason] if advice else []),
        *_price(result),
        *([_warning(result, leak)] if leak else []),
        *(f"Beside {each.name}, {each.summary}." for each in result.bases if each.alignment != "same"),
        *([] if advice else ["This plan has no advice by need. Run it again to get that."]),
    ]
    tone: Tone = "neutral"
    if leak and not advice:
        tone = "bad"
    elif missing_base:
        tone = "unsure"
    attacks = [*result.attacks, *filter(None, [result.boundary_fit])]
    distillations = [each for each in [result.distillation] if each and each.curve]
    return Report(
        title="Plan",
        subject=result.model.name,
        model=result.model,
        tone=tone,
        headline=sentences[0],
        details=sentences[1:],
        lead_table=needs_table(result) if advice else None,
        steps=steps_by_need(result),
        caveat=CAVEAT,
        private_layers=result.deployed_layers,
        summary_tables=[
            *map(price_table, distillations),
            _layers_table(result),
            *([_deployment_table(result)] if result.deployments else []),
            *([_attack_table(result, attacks)] if attacks else []),
        ],
        charts=[
            *map(price_chart, distillations),
            *([_base_chart(result)] if result.base_curve else []),
            _score_chart(result),
        ],
        further_tables=[
            *([_reason_table(result)] if result.deployments else []),
            *([_curve_table(result)] if result.base_curve else []),
            _score_table(result),
            _choice_table(result),
        ],
        tried=list(_tried(result, attacks)),
        data=list(_data(result, attacks)),
    )


def _data(result: PlanResult, attacks: Sequence[PlanAttack]) -> Iterator[str]:
    """A plan draws many more rows than it reads, so it says which figure rests on how many."""
    for source in result.data:
        counts = f"{counted(source.rows, 'row')} ({source.shape}), {source.skipped:,} skipped"
        cut = [f"{source.cut / source.sampled:.0%} of the rows were cut short"] if source.cut else []
        yield "; ".join([f"{source.source}: {counts}", *cut, *source.notes])
    uses = [f"the resilience score read up to {counted(result.rows_read, 'row')}"]
    if attacks:
        uses.insert(0, f"the copies were tested on {_rows_of(attacks)}")
    yield ", and ".join(uses)


def _rows_of(attacks: Sequence[PlanAttack]) -> str:
    least, most = min(each.rows for each in attacks), max(each.rows for each in attacks)
    return counted(most, "row") if least == most else f"{least:,} to {most:,} rows"


def _missing_base(result: PlanResult) -> Iterator[str]:
    status = result.base_status
    hidden = "the cheapest attack, borrowing the private layers from it, was not tried"
    if status == "unknown":
        yield f"No public base is known for this model, so {hidden}."
        yield (
            "For a fine-tune that attack usually recovers most of the model with no query. "
            "Name the base with `--base`, or state with `--no-base` that there is none."
        )
    elif status == "unasked":
        yield f"holdback could not ask the hub for this model's card, which may name a public base, so {hidden}."
    elif status == "named" and not result.base:
        yield f"This model has a base that was not used, so {hidden}."


def _price(result: PlanResult) -> Iterator[str]:
    price = result.price
    distillation = result.distillation
    point = best_student(result)
    if price is None:
        return
    if distillation is None or point is None:
        cause = price.not_measured or CHECKS["nothing-to-copy"]
        yield f"A customer can also train a copy on the answers. What that costs was not measured: {cause}."
        if price.command and distillation is None:
            yield f"To measure it, run `{price.command}`."
        return
    sentences = [f"A customer can train a copy on the answers: {bought(distillation, point)}."]
    milestones = (
        ("Half", distillation.tokens_to_50, price.cost_to_50),
        ("Three quarters", distillation.tokens_to_75, price.cost_to_75),
    )
    for share, tokens, cost in milestones:
        if tokens is None or cost is None:
            sentences.append(f"{share} was not reached within {distillation.curve[-1].tokens:,} tokens.")
            break
        bound = "at most" if tokens == distillation.curve[0].tokens else "about"
        sentences.append(f"{share} takes {bound} {tokens:,} tokens, or {dollars(cost)}.")
    if price.cost_to_50 is not None:
        sentences.append(f"That is at ${price.per_million_tokens:g} for a million tokens (`--price`).")
    yield " ".join(sentences)
    if price.command and distillation.tokens_to_50 is None:
        yield f"To train stronger students on more tokens, run `{price.command}`."


def _leak(result: PlanResult) -> PlanAttack | None:
    """The hidden states of a hardened model are in the advice already, with their cost."""
    return cheapest_leak(result, "hosted" if result.hardened_layers else "split")


def _warning(result: PlanResult, attack: PlanAttack) -> str:
    cost = f"{attack.query_tokens:,} query tokens" if attack.query_tokens else "no query and no training"
    what = "what this model adds to its base" if attack.base else "this model"
    warning = (
        f"Do not publish part of the model as it is. Someone who {_method(attack)} recovers "
        f"{percent(attack.recovery)} of {what}, with {cost} (tested on {counted(attack.rows, 'row')} of text)."
    )
    if not result.anyone_can_run(attack):
        warning += f" That takes {attack.base}, which is not known to be public."
    return warning


def _method(attack: PlanAttack) -> str:
    layers = name_layers(attack.layers)
    if attack.query_tokens:
        trained = name_layers(attack.trained_layers or attack.layers)
        return f"starts from {attack.base or 'random weights'} and fits {trained} to a split's hidden states"
    methods = {"skip": f"skips {layers}", "align": f"borrows {layers} from {attack.base}"}
    return methods.get(attack.name, f"runs the attack {attack.name} on {layers}")


def _layers_table(result: PlanResult) -> Table:
    chosen = result.private_layers if result.decision != "uninformative" else None
    rows: list[tuple[str, ...]] = [("The resilience score", *_layer_cells(result, chosen), _DECISIONS[result.decision])]
    if result.hardened_layers:
        rows.insert(0, ("Hardening", *_layer_cells(result, result.hardened_layers), "exact"))
    return Table(
        title="Which layers to keep private",
        header=("Chosen by", "Private", "Share of the weights", "The choice is"),
        rows=rows,
        note="The resilience score, from the paper EX-Priv, picks the fewest first layers without which the model is "
        "nearly as bad as an untrained one. It predicts only a copier who trains new layers from nothing. "
        + _about_the_choice(result),
        prose=True,
    )


def _layer_cells(result: PlanResult, layers: tuple[int, ...] | None) -> tuple[str, str]:
    return (name_layers(layers), percent(result.model.share_of(layers))) if layers else ("none", UNKNOWN)


def _about_the_choice(result: PlanResult) -> str:
    if result.hardened_layers:
        return "This model is hardened, so its choice is not used."
    if result.decision == "uninformative":
        return (
            "It cannot choose here: the model is that bad with no layer private. "
            "Check that the model is trained and that the data suits it, or lower `--epsilon`."
        )
    outcome = "" if result.private_layers else "No number of first layers is enough here. "
    if result.decision == "clear":
        return outcome.strip()
    clear = f"The shortest clear choice is {name_layers(result.clear_layers)}. " if result.clear_layers else ""
    rows = "`--samples`" if result.settings.samples else "`--max-samples`"
    return (
        f"{outcome}It is too close to call on {counted(result.rows_read, 'row')}. {clear}"
        f"More `--seeds` may settle it, or more rows with {rows}."
    )


def _tried(result: PlanResult, attacks: Sequence[PlanAttack]) -> Iterator[str]:
    for attack in attacks:
        yield f"{attack.name}: {_method(attack)}; scored on {counted(attack.rows, 'row')}"
    if distillation := result.distillation:
        form = "the short form" if distillation.quick else "the full search"
        yield f"distil: trains {distillation.student} on the answers ({form})"
    yield from (f"alignment with {each.name}: {each.summary}" for each in result.bases)
    rows = f"{counted(result.rows_read, 'row')} ({result.tokens_read:,} tokens)"
    sets, seeds = counted(len(result.scores), "set"), counted(result.settings.seeds, "seed")
    yield f"resilience score: {sets} of layers, {seeds}, up to {rows}"


def _deployment_table(result: PlanResult) -> Table:
    layers = name_layers(result.deployed_layers) if result.deployed_layers else "the layers"
    return Table(
        title="If you shipped it as it is",
        header=("Deployment", "Verdict", "Who can copy it", "At what cost"),
        rows=[
            (_DEPLOYMENTS[each.name], each.verdict, each.who, each.cost + _evidence(each))
            for each in result.deployments
        ],
        note=f'Split and hosted publish all but {layers}. "Leaks" means that someone can copy the model.',
        prose=True,
    )


def _evidence(outlook: DeploymentOutlook) -> str:
    if outlook.measured:
        return " (measured)"
    return "" if outlook.verdict == "leaks" else " (still to be checked)"


def _reason_table(result: PlanResult) -> Table:
    return Table(
        title="Why each verdict",
        header=("Deployment", "Reason"),
        rows=[(each.name, each.reason) for each in result.deployments],
        prose=True,
    )


_MEASURES = ("Recovery", "Gain in loss", "Perplexity", "Original")


def _measures(attack: PlanAttack) -> tuple[str, ...]:
    """All from the attack's own rows."""
    return (
        percent(attack.recovery, attack.stderr),
        percent(attack.loss_recovery, attack.loss_recovery_stderr),
        perplexity(attack.loss),
        perplexity(attack.victim_loss),
    )


def _attack_name(result: PlanResult, attack: PlanAttack) -> str:
    return f"{attack.name} ({attack.base})" if attack.base and len(result.bases) > 1 else attack.name


def _attack_table(result: PlanResult, attacks: Sequence[PlanAttack]) -> Table:
    starts = " or ".join(dict.fromkeys(each.start for each in attacks if each.start))
    names = dict.fromkeys(each.name for each in attacks)
    note = "".join(f"`{name}` {_ATTACKS[name]}. " for name in names if name in _ATTACKS) + (
        f"Each copy was tested on {_rows_of(attacks)}. Its start is what the copier has without your layers: {starts}. "
        "Recovery is how much of the way from that start to your model the copy gets, by KL divergence. Gain in loss "
        "is the same by the loss on the text. A lower perplexity predicts the text better; the last column gives "
        "your model's, on the same rows."
    )
    if any(each.recovery is None for each in attacks):
        note += " There is no recovery where the start already matches the model."
    return Table(
        title="The copies that were tried",
        header=("Attack", "Tokens", *_MEASURES),
        rows=[(_attack_name(result, each), f"{each.query_tokens:,}", *_measures(each)) for each in attacks],
        note=note,
    )


def _curve_table(result: PlanResult) -> Table:
    return Table(
        title="Borrowing from the base",
        header=("Private", "Parameters", *_MEASURES),
        rows=[
            (name_layers(each.layers), percent(result.model.share_of(each.layers)), *_measures(each))
            for each in result.base_curve
        ],
        note=f"Each copy was tested on {_rows_of(result.base_curve)}.",
    )


def _score_table(result: PlanResult) -> Table:
    rows = [
        (
            name_layers(each.layers),
            f"{each.rows:,}",
            number(each.mean, each.stderr),
            number(result.threshold if each.rows == result.rows_read else each.threshold),
            number(result.victim_loss if each.rows == result.rows_read else each.victim_loss),
        )
        for each in result.scores
    ]
    fresh = number(result.full_score, result.full_stderr)
    rows.append(
        ("All: a fresh model", f"{result.rows_read:,}", fresh, number(result.threshold), number(result.victim_loss))
    )
    return Table(
        title="The resilience score",
        header=("Random layers", "Rows", "Loss", "Threshold", "The model itself"),
        rows=rows,
        note="The loss is the cross-entropy per token, ± one standard error over rows and seeds, and higher is worse. "
        "The figures of a line come from the same rows. The score picks the smallest prefix that reaches the "
        f"threshold, which is 1 − ε of a fresh model's loss, at ε = {result.settings.epsilon:g}.",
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
        marks=(ReferenceLine(label="Tolerance", at=min(result.settings.epsilon, LOOSEST_EPSILON), axis="y"),),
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
        y_label="Loss per token",
        series=tuple(drawn),
        marks=tuple(ReferenceLine(label=label, at=at, axis="y") for label, at in lines.items()),
    )
