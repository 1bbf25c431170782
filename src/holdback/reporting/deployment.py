"""What `split`, `join` and `tune` did."""

from holdback.reporting.formats import counted, describe_data, number, percent, perplexity
from holdback.reporting.report import Report, Table
from holdback.results.chart import Chart, Series
from holdback.results.deployment import JoinResult, SplitResult, TuneResult, Written
from holdback.results.layers import name_layers


def report_split(result: SplitResult) -> Report:
    share = percent(result.model.share_of(result.private_layers))
    return Report(
        title="Split",
        subject=result.model.name,
        tone="neutral",
        headline=f"Split with {name_layers(result.private_layers)} private: {share} of the parameters.",
        details=[
            "On a padded batch with a cache, the largest difference between the halves' logits and the whole model's "
            f"was {result.logit_difference:.1g}.",
            "The written public files were read back, and hold no private tensor under any name.",
        ],
        caveat="Publish public/ alone. Customers who get hidden states from `serve` can fit a copy of the private "
        "layers to them: measure that with `holdback verify`, or use `serve --whole`.",
        model=result.model,
        private_layers=result.private_layers,
        summary_tables=[_folders(result.public, result.private)],
    )


def report_join(result: JoinResult) -> Report:
    return Report(
        title="Join",
        subject=result.model.name,
        tone="neutral",
        headline="Joined: the tensors are the original's, bit for bit.",
        details=["Their fingerprint was computed from the written files, and is that of the model that was split."],
        caveat=f"{result.joined.folder}/ holds the private layers. Do not publish it.",
        model=result.model,
        private_layers=result.private_layers,
        summary_tables=[_folders(result.joined)],
    )


def report_tune(result: TuneResult) -> Report:
    losses, rank = (result.loss_before, *result.losses), result.settings.lora
    improved = losses[-1] < losses[0]
    trained = "the public layers" if rank is None else f"a LoRA adapter of rank {rank}"
    details = [
        f"Trained {trained} ({counted(result.trained_parameters, 'parameter')}) on "
        f"{counted(result.training_rows, 'row')} at the learning rate {result.learning_rate:g}.",
        f"The private half was asked for the states of {counted(result.fetched_tokens, 'token')}.",
    ]
    if min(losses) < losses[-1]:
        details.append("The loss was lower before the last epoch. Try fewer --epochs or a lower --learning-rate.")
    rows = [(str(epoch or "start"), number(loss), perplexity(loss)) for epoch, loss in enumerate(losses)]
    chart = Chart(
        title="Loss by epoch",
        caption="The saved weights are those of the last epoch.",
        x_label="Epoch",
        y_label="Loss (nats per token)",
        series=(Series(label="Held-out rows", x=tuple(range(len(losses))), y=tuple(losses)),),
    )
    return Report(
        title="Tune",
        subject=result.model.name,
        tone="neutral" if improved else "unsure",
        headline=f"The held-out loss {'fell' if improved else 'did not fall: it went'} from {number(losses[0])} to "
        f"{number(losses[-1])}.",
        details=details,
        caveat=f"The loss is in nats per token, on {counted(result.held_out_rows, 'row')} of the same data that "
        "training never saw.",
        model=result.model,
        private_layers=result.private_layers,
        summary_tables=[
            Table(title="Held-out loss", header=("Epoch", "Loss", "Perplexity"), rows=rows),
            _folders(result.tuned),
        ],
        charts=[chart] * (len(losses) > 2),
        data=[describe_data(summary) for summary in result.data],
    )


def _folders(*written: Written) -> Table:
    rows = [(f"{each.folder}/", f"{each.tensors:,}", f"{each.bytes / 2**20:,.1f}") for each in written]
    return Table(title="Written", header=("Folder", "Tensors", "MiB"), rows=rows)
