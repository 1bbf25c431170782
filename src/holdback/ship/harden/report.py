"""What `harden` did."""

from holdback.core.ancestry import unconfirmed
from holdback.core.options import command_line
from holdback.core.report import Chart, ReferenceLine, Report, Series, Table
from holdback.core.words import UNKNOWN, counted, describe_data, layer_ranges, name_layers, number, percent
from holdback.ship.harden.result import HardenResult, PrefixGain

_MORE = "More `--train-tokens`, `--epochs` or private layers keep more."


def report_harden(result: HardenResult) -> Report:
    layers = result.private_layers
    keeps_too_little = result.gain_kept is not None and result.gain_kept < result.settings.keep
    tables = [_curve_table(result)]
    if result.benchmarks:
        tables.append(_benchmark_table(result))
    return Report(
        title="Harden",
        subject=result.model.name,
        tone="unsure" if layers is None or keeps_too_little else "neutral",
        headline=_headline(result),
        details=[*_published(result), *_gain(result), *result.left_behind],
        command=_next(result),
        caveat="A customer of a split can still copy the private layers, from the hidden states that they are sent. "
        "`holdback verify` measures what that costs, and a mark shows whose copy it is. `serve --whole` sends none.",
        model=result.model,
        private_layers=layers,
        summary_tables=tables,
        charts=[] if result.tuned_loss is None else [_chart(result)],
        tried=[_training(result)],
        data=[describe_data(summary) for summary in result.data],
    )


def _headline(result: HardenResult) -> str:
    if result.private_layers is None:
        best = max(result.curve, key=lambda point: point.gain_kept or 0)
        return (
            f"No prefix that was tried keeps {percent(result.settings.keep)} of the gain, so no model was written. The "
            f"best, of {counted(best.layers, 'layer')}, keeps {percent(best.gain_kept)}."
        )
    opening = f"Hardened with {name_layers(result.private_layers)} private"
    if result.gain_kept is None:
        loss = next(point.loss for point in result.curve if point.layers == len(result.private_layers))
        return f"{opening}: the held-out loss went from {number(result.base_loss)} to {number(loss)}."
    interval = _interval(result.gain_kept_interval)
    return f"{opening}: it keeps {percent(result.gain_kept)} of the gain (95% interval: {interval})."


def _published(result: HardenResult) -> list[str]:
    if (equality := result.equality) is None:
        return [f"{_MORE} To take a prefix as it is, name it with `--private` and the same `--out`."]
    if not equality.equal:
        return [f"The written model differs from its base outside the private layers, in {equality.examples[0]}."]
    if equality.public != "yes":
        cause = unconfirmed(equality.base, equality.ground)
        return [f"The other {equality.tensors:,} tensors of `model/` equal those of its base, but {cause}."]
    told = f" The release also shows {'; '.join(equality.also_published)}." if equality.also_published else ""
    return [
        f"The other {equality.tensors:,} tensors of `model/` were read back, and equal those of {equality.base}. So "
        f"someone who has only the published part has the base, and none of your weights.{told}"
    ]


def _gain(result: HardenResult) -> list[str]:
    rows = counted(result.scoring_rows, "held-out row")
    settings = result.settings
    if result.tuned_loss is None:
        return [f"The loss is on {rows}. With no fine-tune to compare with, no share of a gain was measured."]
    tuned = "training every layer" if result.model.fingerprint == result.base.fingerprint else "the fine-tune"
    if result.measure == "loss":
        where = rows if result.scored_tokens == "rows" else f"the answers of {rows}"
        sentences = [
            f"The gain is the fall in loss on {where}: from {number(result.base_loss)} for the base to "
            f"{number(result.tuned_loss)} for {tuned}."
        ]
    else:
        why = "that it wrote itself" if not settings.data else "on which its loss is not clearly below the base's"
        sentences = [f"The gain is the base's KL divergence from the fine-tune, on {rows} {why}."]
    sentences += [
        f"On the answers alone it keeps {percent(point.answer_gain_kept)} ({_interval(point.answer_interval)})."
        for point in result.curve
        if point.layers == len(result.private_layers or ()) and point.answer_gain_kept is not None
    ]
    if result.gain_kept is not None and result.gain_kept < settings.keep:
        sentences.append(f"Less than {percent(settings.keep)} is kept. {_MORE}")
    elif result.gain_kept_interval and result.gain_kept_interval[0] < settings.keep:
        sentences.append(f"The interval reaches below {percent(settings.keep)}; more `--scoring-rows` narrow it.")
    return sentences


def _next(result: HardenResult) -> str:
    if result.hardened is None or result.private_layers is None:
        return ""
    layers = layer_ranges(result.private_layers)
    # Only the owner's own word is passed on. A base that was inferred never becomes --base.
    return command_line("split", result.hardened.name, private=layers, base=result.settings.base)


def _training(result: HardenResult) -> str:
    if result.learning_rate is None:
        return "Nothing was trained: the fine-tune's own first layers are all of it."
    way = "Trained from the base" if result.settings.from_base else "Distilled"
    sampled = f", {result.sampled_tokens:,} of them sampled from the model" if result.sampled_tokens > 1 else ""
    return (
        f"{way} on {counted(result.training_tokens, 'token')}{sampled}, for {counted(result.settings.epochs, 'epoch')} "
        f"at the learning rate {result.learning_rate:.2g}, in {result.precision}."
    )


def _interval(interval: tuple[float, float] | None) -> str:
    return UNKNOWN if interval is None else f"{percent(interval[0])} to {percent(interval[1])}"


def _curve_table(result: HardenResult) -> Table:
    untrained = {point.layers: point.gain_kept for point in result.untrained_curve}
    trained = {point.layers: point for point in result.curve}
    trials = {point.layers: point for point in result.trials}

    def cells(count: int) -> tuple[str, ...]:
        point = trained.get(count)
        if point is None and count in trials:
            return (f"{percent(trials[count].gain_kept)} in a short trial", "", "", "")
        if point is None:
            return ("not trained", "", "", "")
        return percent(point.gain_kept), _interval(point.interval), percent(point.divergence_closed), number(point.loss)

    return Table(
        title="Each prefix",
        header=("Private", "With no training", "Gain kept", "95% interval", "KL closed", "Loss"),
        rows=[
            (f"{count} of {result.base.depth}", percent(untrained.get(count)), *cells(count))
            for count in sorted({*trained, *trials, *untrained})
        ],
    )


def _benchmark_table(result: HardenResult) -> Table:
    rows = [
        (
            each.name,
            f"{each.rows:,}",
            *map(percent, (each.base, each.tuned, each.hardened, each.gain_kept)),
            _interval(each.interval),
        )
        for each in result.benchmarks
    ]
    return Table(
        title="Benchmarks",
        header=("Score", "Rows", "Base", "Fine-tune", "Hardened", "Gain kept", "95% interval"),
        rows=rows,
        note="A share is given only where the fine-tune is clearly better than the base.",
    )


def _chart(result: HardenResult) -> Chart:
    def series(label: str, points: tuple[PrefixGain, ...]) -> Series:
        errors = (0.0, *((point.interval[1] - point.interval[0]) / 2 if point.interval else 0.0 for point in points))
        x, y = (0, *(point.layers for point in points)), (0.0, *(point.gain_kept for point in points))
        return Series(label=label, x=x, y=y, errors=errors)

    curves = {"Hardened": result.curve, "With no training": result.untrained_curve}
    return Chart(
        title="Gain kept against the layers private",
        caption="All other tensors are the base's. With no training, the private layers are the fine-tune's own. "
        "Bars are 95% intervals over the held-out rows.",
        x_label="Private layers",
        y_label="Gain kept",
        series=tuple(series(label, points) for label, points in curves.items() if points),
        marks=(ReferenceLine(label="--keep", at=result.settings.keep, axis="y"),),
        percent=True,
    )
