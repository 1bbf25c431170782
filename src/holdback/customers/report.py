"""The tables of `customer list`, and what is said of an adapter."""

import datetime
import shlex
from collections.abc import Sequence
from pathlib import Path

from rich.cells import cell_len

from holdback.core.words import printable
from holdback.customers.result import PROBED_TOKENS, CustomerStatus, Effects, Harm
from holdback.guarding.usage import today, tokens_text

HARMS: dict[Harm, str] = {
    "cheaper-copy": "With the adapter, a copy of your model costs under half as many tokens.",
    "weaker-mark": "With the adapter, the answers still give a copy, and carry under a quarter of the text mark.",
    "reveals-pattern": "With the adapter, the answers show the key's pattern, which could then be taken out of a copy.",
}
_VLLM_RANKS = (8, 16, 32, 64, 128)


def effects_text(effects: Effects) -> list[str]:
    if effects.is_measured:
        price = (
            f"The price: {effects.tokens:,} tokens recover {effects.plain_recovery:.0%} of your model. "
            f"With the adapter, half as many recover {effects.recovery:.0%}."
        )
    else:
        price = f"The price was not measured: no copy learnt from {effects.tokens:,} tokens."
    if effects.mark_strength is None:
        return [price, "The text mark was not measured: this model has too few tokens that can carry one."]
    mark = (
        f"The text mark: with the adapter it has {effects.mark_strength:.0%} of its strength, and "
        f"{PROBED_TOKENS:,} tokens would show about {effects.revealed:.0%} of its pattern, against "
        f"{effects.plain_revealed:.0%} without."
    )
    return [price, mark]


def serving_text(folder: Path, rank: int, config_folder: Path, *, converts: bool) -> list[str]:
    """`config_folder` has the config.json of the owner's model. `converts` is whether llama.cpp can take the LoRA."""
    gguf = f"{folder}.gguf"
    convert = ["python", "convert_lora_to_gguf.py", str(folder), "--base", str(config_folder), "--outfile", gguf]
    largest = min(each for each in _VLLM_RANKS if each >= rank)
    vllm = ["--enable-lora", "--max-lora-rank", str(largest), "--lora-modules", f"{folder.name}={folder}"]
    lines = [
        "`holdback serve` applies it to this key. Behind `holdback guard --keys`, add to your server's flags:",
        f"  vLLM: {shlex.join(vllm)}",
        f"    The customer then asks for the model {folder.name}.",
    ]
    if not converts:
        return [*lines, "  llama.cpp: none. Its converter transposes the LoRAs of GPT-2's family, so they do not load."]
    return [*lines, f"  llama.cpp: {shlex.join(['--lora', gguf])}", f"    First convert it: {shlex.join(convert)}"]


def print_customers(customers: Sequence[CustomerStatus], last_days: int | None) -> None:
    rows = [["Customer", "Key", "Quota", "Spent", "Monthly quota", "This month", "Left"]]
    for each in customers:
        counts = (each.quota, each.spent, each.monthly_quota, each.spent_this_month, each.left)
        rows.append([each.name, _key_state(each), *map(tokens_text, counts)])
    _print_table(rows, text_columns=2)
    alerts = [[each.name, code, str(day)] for each in customers for code, day in each.alerts.items()]
    if alerts:
        print()
        _print_table([["Customer", "Alert", "Latest"], *alerts], text_columns=3)
    copies = [[each.name, folder] for each in customers for folder in each.copies]
    if copies:
        print()
        _print_table([["Customer", "Marked copy"], *copies], text_columns=2)
    adapters = [
        [each.name, each.adapter.name, "retrained" if each.adapter.retrained else "their own", str(each.adapter.date)]
        for each in customers
        if each.adapter
    ]
    if adapters:
        print()
        _print_table([["Customer", "Adapter", "Weights", "Admitted"], *adapters], text_columns=4)
    if last_days:
        since = today() - datetime.timedelta(days=last_days - 1)
        days = [["Customer", "Day", "Tokens"]]
        for each in customers:
            days += [[each.name, str(day), f"{tokens:,}"] for day, tokens in each.by_day.items() if day >= since]
        print()
        _print_table(days, text_columns=2)


def _key_state(customer: CustomerStatus) -> str:
    if customer.revoked:
        return f"revoked {customer.revoked}"
    return "active" if customer.has_key else "none"


def _print_table(rows: list[list[str]], text_columns: int) -> None:
    """The columns after `text_columns` are numbers. No line is wrapped or cut, so that a name can be copied."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = []
        for column, cell in enumerate(row):
            padding = " " * (widths[column] - cell_len(cell))
            cells.append(cell + padding if column < text_columns else padding + cell)
        print("  ".join(cells).rstrip())
