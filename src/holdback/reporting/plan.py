"""A plan, in words."""

import itertools

from holdback.reporting.formats import counted, describe_data, number, percent, perplexity
from holdback.reporting.plan_charts import plan_charts
from holdback.reporting.report import Report, Table, Tone
from holdback.results.layers import name_layers
from holdback.results.plan import PlanAttack, PlanResult

CAVEAT = (
    "The resilience score is a prediction about one kind of copier, who fine-tunes from random private layers. "
    "It is not a proof that the model cannot be copied."
)


def report_plan(result: PlanResult) -> Report:
    advice, tone = _advice(result)
    sentences = [advice, *_doubts(result)]
    if copier := _successful_copier(result):
        sentences, tone = [_warning(result, copier), *sentences], "bad"
    rows = f"{counted(result.rows_read, 'row')} ({result.tokens_read:,} tokens)"
    sets, seeds = counted(len(result.scores), "set"), counted(result.settings.seeds, "seed")
    tried = [f"resilience score: {sets} of layers, {seeds}, up to {rows}"]
    tried += [
        f"{copier.name}: {_method(result, copier)}, on {counted(copier.rows, 'row')}" for copier in result.copiers
    ]
    return Report(
        title="Plan",
        subject=result.model.name,
        model=result.model,
        charts=plan_charts(result),
        data=[describe_data(summary) for summary in result.data],
        tone=tone,
        headline=sentences[0],
        details=sentences[1:],
        summary_tables=[_decision_table(result), *([_copier_table(result)] if result.copiers else [])],
        further_tables=[_choice_table(result), _score_table(result)],
        tried=tried,
        caveat=CAVEAT,
        private_layers=result.private_layers,
    )


def _advice(result: PlanResult) -> tuple[str, Tone]:
    if result.decision == "uninformative":
        return (
            "The score cannot choose: at this ε the model passes the threshold with no layer private.",
            "unsure",
        )
    if result.private_layers is None:
        return (
            "No prefix of layers reaches the threshold, so the score advises keeping the whole model private.",
            "unsure",
        )
    layers, share = name_layers(result.private_layers), percent(result.private_share)
    if result.decision == "too close":
        return (
            f"The score picks {layers} to keep private ({share} of the parameters), but it is too close to call.",
            "unsure",
        )
    return f"The score picks {layers} to keep private ({share} of the parameters).", "neutral"


def _doubts(result: PlanResult) -> list[str]:
    if result.decision == "uninformative":
        return ["Check that the model is trained and that the data suits it, or lower --epsilon."]
    if result.decision == "clear":
        return []
    fallback = f"The smallest prefix that clearly passes is {name_layers(result.clear_layers or ())}."
    return [
        "A score lies within its error of the threshold. More --data, --samples or --seeds may settle it.",
        fallback if result.clear_layers else "No prefix clearly passes.",
    ]


def _successful_copier(result: PlanResult) -> PlanAttack | None:
    """The best copier that recovers more than ε and whose loss is nearer the victim's than a fresh model's."""
    successes = [
        copier
        for copier in result.copiers
        if (copier.recovery or 0) > result.settings.epsilon
        and copier.loss < (copier.victim_loss + result.full_score) / 2
    ]
    return max(successes, key=lambda copier: copier.recovery or 0, default=None)


def _warning(result: PlanResult, copier: PlanAttack) -> str:
    return (
        f"A copier who {_method(result, copier)} recovers {percent(copier.recovery)} of this model "
        "with no query and no training."
    )


def _method(result: PlanResult, copier: PlanAttack) -> str:
    layers = name_layers(result.private_layers or ())
    return f"borrows {layers} from the relative {result.relative}" if copier.name == "relative" else f"skips {layers}"


def _decision_table(result: PlanResult) -> Table:
    rows: list[tuple[str, ...]] = [("The model itself", number(result.victim_loss))]
    rows += [
        (f"With {name_layers(score.layers)} random (RS)", number(score.mean, score.stderr))
        for score in result.scores
        if score.layers == result.private_layers
    ]
    rows.append((f"Threshold at ε = {result.settings.epsilon:g}", number(result.threshold)))
    rows.append(("A fresh model, RS(full)", number(result.full_score, result.full_stderr)))
    return Table(title="The decision", header=("Model", "Loss"), rows=rows)


def _copier_table(result: PlanResult) -> Table:
    return Table(
        title="Copiers that cost nothing",
        header=("Copier", "Recovery", "Perplexity", "At its start"),
        rows=[
            (
                copier.name,
                percent(copier.recovery, copier.stderr),
                perplexity(copier.loss),
                perplexity(copier.start_loss),
            )
            for copier in result.copiers
        ],
        note=f"The model's own perplexity is {perplexity(result.copiers[0].victim_loss)}. "
        "Recovery is the share of the gap from the copier's start to the model that it closes: "
        + "; ".join(
            f"{copier.name} starts from {copier.start}"
            + (", which already matches the model, so privacy protects nothing" if copier.recovery is None else "")
            for copier in result.copiers
        )
        + ".",
    )


def _choice_table(result: PlanResult) -> Table:
    rows: list[tuple[str, ...]] = []
    for (layers, clear), group in itertools.groupby(result.choices, lambda c: (c.private_layers, c.clear)):
        first, *rest = (f"{choice.epsilon:g}" for choice in group)
        chosen = name_layers(layers) if layers else "no prefix passes"
        share = percent(result.model.share_of(layers) if layers else None)
        rows.append((f"{first} to {rest[-1]}" if rest else first, chosen + ("" if clear else " (close)"), share))
    return Table(title="The choice at each ε", header=("ε", "Private", "Parameters"), rows=rows)


def _score_table(result: PlanResult) -> Table:
    return Table(
        title="Every score",
        header=("Random", "RS", "Rows"),
        rows=[(name_layers(s.layers), number(s.mean, s.stderr), f"{s.rows:,}") for s in result.scores],
        note="Mean loss in nats per token, ± one standard error over rows and seeds.",
    )
