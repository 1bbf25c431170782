"""How many tokens the owner's keys allow together, and whether a server keeps to them."""

import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from holdback.core.option_groups import ServerOptions
from holdback.decide.assessment import AllowedTokens
from holdback.dialects.replies import Stopped, Unanswered
from holdback.dialects.transport import Address, Transport
from holdback.guarding.keys import Keys, keys_path
from holdback.guarding.usage import existing_usage


def read_allowance(keys_file: str | None, usage_file: str | None) -> AllowedTokens:
    """Customers can pool their answers, so all keys count. A monthly quota alone adds up without end."""
    if keys_file is None:
        return AllowedTokens(tokens=None, ground="no-keys")
    keys = Keys(keys_path(keys_file))
    knows_usage = Path(usage_file or f"{keys_file}.usage").expanduser().exists()
    allowance = _total(keys, _spent(keys_file, usage_file), knows_usage=knows_usage)
    return replace(allowance, has_adapters=any(each.adapter for each in keys.customers))


def as_enforced(
    allowance: AllowedTokens, keys_file: str, address: Address, options: ServerOptions, usage_file: str | None = None
) -> AllowedTokens:
    """A file of keys limits nothing unless this server refuses strangers, and gives our key its quota in that file."""
    if allowance.tokens is None:
        return allowance
    status, _ = _ask_usage(replace(address, key=""), options)
    if status == 200:
        return AllowedTokens(tokens=None, ground="open-server")
    _, usage = _ask_usage(address, options)
    keys = Keys(keys_path(keys_file))
    quotas = [(customer.name, customer.quota) for customer in keys.customers]
    if status != 401 or (usage.get("name"), usage.get("quota")) not in quotas:
        return replace(allowance, ground="unconfirmed")
    spent = _spent(keys_file, usage_file)
    if isinstance(usage.get("spent"), int) and usage["spent"] > spent.get(usage["name"], 0):
        # The server counts in another file, so ours may not show what revoked keys got.
        return replace(_total(keys, spent, knows_usage=False), has_adapters=allowance.has_adapters)
    return allowance


def _spent(keys_file: str, usage_file: str | None) -> dict[str, int]:
    with existing_usage(keys_file, usage_file) as usage:
        return usage.spent_by_name()


def _total(keys: Keys, spent: dict[str, int], *, knows_usage: bool) -> AllowedTokens:
    """Answers that were given stay given, also to a name that has since been taken out of the file."""
    tokens = dict(spent)
    for customer in keys.records:
        has_key = keys.key_of(customer.name) is not None
        may_have_spent_it_all = customer.revoked is not None and not knows_usage
        if not has_key and not may_have_spent_it_all:
            continue
        if customer.quota is None:
            return AllowedTokens(tokens=None, ground="no-quota", key=customer.name)
        tokens[customer.name] = max(customer.quota, spent.get(customer.name, 0))
    return AllowedTokens(tokens=sum(tokens.values()), ground="quotas")


def _ask_usage(address: Address, options: ServerOptions) -> tuple[int | None, dict[str, Any]]:
    with closing(Transport(address, options)) as transport:
        try:
            status, body = transport.exchange(f"{address.api}/usage", None)
        except (Stopped, Unanswered):
            return None, {}
    try:
        usage = json.loads(body)
    except (ValueError, RecursionError):
        return status, {}
    return status, usage if status == 200 and isinstance(usage, dict) else {}
