"""What `split`, `join` and `tune` did."""

from holdback.core.ancestry import unconfirmed
from holdback.core.options import command_line
from holdback.core.report import TONES, Chart, Report, Series, Table
from holdback.core.results import Verdict
from holdback.core.words import counted, describe_data, layer_ranges, name_layers, number, percent, perplexity
from holdback.ship.split.result import JoinResult, SplitResult, TuneResult, Written

_SETTING_NAMES = {
    "chat-template": "chat template",
    "generation-settings": "generation settings",
    "tokenizer-settings": "texts in the tokenizer's settings",
    "config-settings": "notes and generation settings in config.json",
}


def report_split(result: SplitResult) -> Report:
    split, hosted = result.assessment, result.hosted_assessment
    verdict = split.verdict if split else "inconclusive"
    may_publish = hosted is not None and hosted.verdict == "holds"
    share = percent(result.model.share_of(result.private_layers))
    doubts = {each.check for each in split.requirements if each.verdict != "holds"} if split else set()
    if split is None or (doubts == {"missing-attack"} and not result.settings.verified):
        headline = "Not checked, so do not publish public/ yet: nothing shows that a customer cannot copy this split."
        if may_publish:
            headline = "You may publish public/ and serve answers alone. Serving hidden states was not checked."
    elif verdict == "holds":
        headline = split.reason
    elif may_publish:
        headline = f"You may publish public/ and serve answers alone, but do not serve hidden states. {split.reason}"
    else:
        headline = f"Do not publish public/{'' if verdict == 'leaks' else ' yet'}. {split.reason}"
    rows = [
        (name, assessment.verdict, assessment.reason)
        for name, assessment in (("public/ and hidden states", split), ("public/ and answers alone", hosted))
        if assessment
    ]
    deployments = Table(title="Deployments", header=("Handed over", "Verdict", "Why"), rows=rows, prose=True)
    folders = _folders(result.public, result.private)
    return Report(
        title="Split",
        subject=result.model.name,
        tone=TONES[verdict],
        headline=headline,
        command="" if verdict == "holds" else _next_command(result),
        details=[
            *_base_equality(result),
            *_own_settings(result),
            f"Split with {name_layers(result.private_layers)} private: {share} of the parameters.",
            "On a padded batch with a cache, the largest difference between the halves' logits and the whole model's "
            f"was {result.logit_difference:.1g}.",
            _read_back(result),
        ],
        caveat=_split_caveat(verdict, may_publish),
        model=result.model,
        private_layers=result.private_layers,
        summary_tables=[deployments, folders] if rows else [folders],
    )


def _next_command(result: SplitResult) -> str:
    settings, layers = result.settings, layer_ranges(result.private_layers)
    bases = {"base": settings.base, "no_base": settings.no_base}
    if result.assessment is None or result.assessment.verdict != "leaks":
        return command_line("check", settings.model, deployment="split", private=layers, **bases)
    # A plan ends in a recommendation, which its owner has seen.
    return "" if settings.plan else command_line("plan", settings.model, **bases)


def _base_equality(result: SplitResult) -> list[str]:
    if (equality := result.base_equality) is None:
        if result.assessment is None or result.assessment.base != "unknown":
            return []
        return [
            "The model's files name no base, so public/ was compared with none. If it is a fine-tune, public/ holds "
            "your tuned layers, and whoever has the base may rebuild the rest. Name it with --base, or state --no-base."
        ]
    tensors = counted(equality.tensors, "public tensor")
    if not equality.equal:
        return [
            f"public/ is not the base {equality.base}: there are {counted(equality.differing, 'difference')} in its "
            f"{tensors} and its config. `holdback harden` moves your own work into the private layers."
        ]
    if equality.public != "yes":
        cause = unconfirmed(equality.base, equality.ground)
        return [f"All {tensors} equal those of its base, but {cause}. If it is public, say so with --base."]
    return [
        f"All {tensors} equal those of the base {equality.base}, so they give away nothing that is not public.",
        *([f"public/ does publish {'; '.join(equality.also_published)}."] if equality.also_published else []),
        "A customer of a split can still copy it, from the hidden states. `serve --mark` makes such a copy traceable, "
        "and `serve --whole` gives out no hidden state.",
    ]


def _own_settings(result: SplitResult) -> list[str]:
    if not result.own_settings:
        return []
    names = " and ".join(_SETTING_NAMES[each] for each in result.own_settings)
    if result.settings.publish_settings:
        return [f"Because of --publish-settings, public/ shows your own {names}."]
    return [
        f"Your own {names} stayed in private/. public/ has the public base's, or none, so a customer's prompts and "
        "answers may differ from yours. --publish-settings publishes yours."
    ]


def _read_back(result: SplitResult) -> str:
    whole = "The written public files were read back. No tensor is a private one, renamed, transposed or rounded"
    if result.shortest_run_found is None:
        return f"{whole}. Slices, fused tensors and buffers were not looked for."
    return (
        f"{whole}, and none holds a run of {result.shortest_run_found:,} weights from a private one's rows or columns. "
        "Values that were rescaled, interleaved or trained further would not be found."
    )


def _split_caveat(verdict: Verdict, may_publish: bool) -> str:
    if verdict == "holds":
        return "Publish public/ alone. The verdict covers the attacks and the budget that were tried, and no others."
    if may_publish:
        return "Only the hosted release, with `serve --whole`, holds. Whoever gets hidden states can fit a copy."
    return "Keep both folders to yourself for now: what is handed over cannot be taken back. `serve --whole` runs both."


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
    ]
    if result.private_layers:
        details.append(f"The private half was asked for the states of {counted(result.fetched_tokens, 'token')}.")
    else:
        details.append(
            f"No data left this machine. To have it served on a fine-tune of this model, send its owner "
            f"{result.tuned.folder}/ alone. They will see your prompts, and an adapter can reveal its training data."
        )
    if result.settings.url:
        details.append(f"The server at {result.settings.url} was sent every row of the data, and can read them.")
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
        private_layers=result.private_layers or None,
        summary_tables=[
            Table(title="Held-out loss", header=("Epoch", "Loss", "Perplexity"), rows=rows),
            _folders(result.tuned),
        ],
        charts=[chart] if len(losses) > 2 else [],
        data=[describe_data(summary) for summary in result.data],
    )


def _folders(*written: Written) -> Table:
    rows = [(f"{each.folder}/", f"{each.tensors:,}", f"{each.bytes / 2**20:,.1f}") for each in written]
    return Table(title="Written", header=("Folder", "Tensors", "MiB"), rows=rows)
