"""Adding, changing, listing and revoking customers."""

import secrets
from pathlib import Path

from holdback.core.errors import InputError
from holdback.core.options import command_line
from holdback.core.progress import Progress
from holdback.customers.options import DEFAULT_QUOTA, AddOptions, CustomerOptions, ListOptions, SetOptions
from holdback.customers.result import CustomerStatus
from holdback.guarding.keys import Keys, keys_path, shown
from holdback.guarding.keys_editing import editing
from holdback.guarding.secret_files import VARIABLES, make_secrets, secrets_folder
from holdback.guarding.usage import existing_usage, today


def add_customer(options: AddOptions, progress: Progress) -> str:
    """One who was revoked, or who only had a marked copy, keeps their record."""
    name, path, key = options.name, keys_path(options.keys), _new_key()
    had_file = path.exists()
    with editing(path, create=True) as document:
        before = document.entries.get(name, {})
        if "key" in before and "revoked" not in before:
            raise InputError(f"{shown(name)} has a key in {path} already", f"Run `{_command('rotate', options)}`.")
        _refuse_quota_below_spent(options)
        fields = options.limits.fields()
        if "revoked" not in before and "quota" not in fields:
            fields["quota"] = DEFAULT_QUOTA if options.limits.monthly_quota is None else None
        document.add(name)
        for field, value in {"key": key, "revoked": None, **fields}.items():
            document.set(name, field, value)
        document.check()
        _make_secrets(path, had_file, progress)
    quota = (before | fields).get("quota")
    limit = "no quota for all time" if quota is None else f"a quota of {quota:,} tokens"
    progress.note(f"Added {name} to {path}, with {limit}.")
    return key


def set_limits(options: SetOptions, progress: Progress) -> None:
    name = options.name
    with editing(keys_path(options.keys)) as document:
        document.require(name)
        _refuse_quota_below_spent(options)
        for field, value in options.limits.fields().items():
            document.set(name, field, value)
    progress.note(f"Changed the limits of {name}.")


def rotate_key(options: CustomerOptions, progress: Progress) -> str:
    key = _new_key()
    with editing(keys_path(options.keys)) as document:
        entry = document.require(options.name)
        if "key" not in entry or "revoked" in entry:
            cause = f"{shown(options.name)} has no key that works"
            raise InputError(cause, f"To give them one, run `{_command('add', options)}`.")
        document.set(options.name, "key", key)
    progress.note(f"The old key of {options.name} no longer works. Their usage and their marks stay.")
    return key


def revoke_customer(options: CustomerOptions, progress: Progress) -> None:
    with editing(keys_path(options.keys)) as document:
        entry = document.require(options.name)
        document.set(options.name, "revoked", entry.get("revoked", today()))
        document.set(options.name, "key", None)
    progress.note(f"Revoked {options.name}. They stay on record, so `match --keys` still looks for their mark.")


def list_customers(options: ListOptions) -> list[CustomerStatus]:
    keys = Keys(keys_path(options.keys))
    statuses = []
    with existing_usage(options.keys, options.usage) as usage:
        for customer in keys.records:
            has_key = keys.key_of(customer.name) is not None
            status = CustomerStatus(
                name=customer.name,
                has_key=has_key,
                revoked=customer.revoked,
                quota=customer.quota,
                monthly_quota=customer.monthly_quota,
                spent=usage.spent(customer.name),
                spent_this_month=usage.spent_in_month(customer.name),
                left=usage.left(customer) if has_key else 0,
                by_day=usage.by_day(customer.name),
                alerts=usage.alerts(customer.name),
                copies=tuple(dict.fromkeys(copy.folder for copy in customer.copies)),
            )
            statuses.append(status)
    return statuses


def _refuse_quota_below_spent(options: AddOptions | SetOptions) -> None:
    """`check` takes a quota as the most that its key has ever had."""
    with existing_usage(options.keys, options.listing.usage) as usage:
        spent = usage.spent(options.name)
    if options.limits.quota is not None and options.limits.quota < spent:
        cause = f"{shown(options.name)} has spent {spent:,} tokens, which is more than --quota"
        raise InputError(cause, f"Give at least {spent}, which leaves them none.")


def _new_key() -> str:
    return secrets.token_hex(24)


def _make_secrets(keys: Path, had_keys: bool, progress: Progress) -> None:
    folder = secrets_folder(keys)
    made = make_secrets(keys)
    if made:
        progress.note(f"Wrote your secrets to {folder}. Back it up: no mark can be found without it.")
    if had_keys and folder / "mark" in made:
        progress.note(f"If you have marked before, {folder / 'mark'} must hold that {VARIABLES['mark']}.")


def _command(action: str, options: CustomerOptions) -> str:
    return command_line("customer", action, options.name, keys=options.keys)
