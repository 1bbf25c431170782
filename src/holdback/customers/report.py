"""The tables of `customer list`."""

import datetime
from collections.abc import Sequence

from rich.cells import cell_len

from holdback.core.words import printable
from holdback.customers.result import CustomerStatus
from holdback.guarding.usage import today, tokens_text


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
