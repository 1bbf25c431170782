"""Adding, changing, listing and revoking customers."""

import functools
import secrets
from pathlib import Path
from typing import TYPE_CHECKING

from holdback.core.errors import InputError
from holdback.core.options import command_line
from holdback.core.progress import Progress
from holdback.core.run import Run
from holdback.customers.options import (
    DEFAULT_QUOTA,
    AdapterOptions,
    AddOptions,
    CustomerOptions,
    ListOptions,
    SetOptions,
)
from holdback.customers.report import serving_text
from holdback.customers.result import CustomerStatus
from holdback.guarding.keys import Keys, keys_path, read_keys_text, shown
from holdback.guarding.keys_editing import KeysDocument, editing
from holdback.guarding.sealed import adapters_folder, seal
from holdback.guarding.secret_files import VARIABLES, find_secret, make_secrets, secrets_folder
from holdback.guarding.usage import existing_usage, today

if TYPE_CHECKING:
    from holdback.customers.admission import AdmittedAdapter


def add_customer(options: AddOptions, run: Run) -> str:
    """One who was revoked, or who only had a marked copy, keeps their record."""
    name, path, key = options.name, keys_path(options.keys), _new_key()
    had_file = path.exists()
    # Admission takes minutes, so a mistake is found before it, and the file is not locked during it.
    if had_file:
        existing = KeysDocument(path, read_keys_text(path))
        _refuse_second_key(existing, options)
        _refuse_second_secret(existing)
    _refuse_quota_below_spent(options)
    admitted = _admit(options.tuned, run)
    with editing(path, create=True) as document:
        _refuse_second_key(document, options)
        before = document.entries.get(name, {})
        fields = options.limits.fields()
        if "revoked" not in before and "quota" not in fields:
            fields["quota"] = DEFAULT_QUOTA if options.limits.monthly_quota is None else None
        document.add(name)
        for field, value in {"key": key, "revoked": None, **fields}.items():
            document.set(name, field, value)
        document.check()
        _make_secrets(path, had_file, run.progress)
        notes = _seal(admitted, document, options) if admitted else []
    quota = (before | fields).get("quota")
    limit = "no quota for all time" if quota is None else f"a quota of {quota:,} tokens"
    for note in (f"Added {name} to {path}, with {limit}.", *notes):
        run.progress.note(note)
    return key


def change_customer(options: SetOptions, run: Run) -> None:
    name, path = options.name, keys_path(options.keys)
    KeysDocument(path, read_keys_text(path)).require(name)
    _refuse_quota_below_spent(options)
    admitted = _admit(options.tuned, run)
    with editing(path) as document:
        document.require(name)
        _refuse_quota_below_spent(options)
        for field, value in options.limits.fields().items():
            document.set(name, field, value)
        notes = _seal(admitted, document, options) if admitted else []
    for note in (f"Changed {name} in {path}.", *notes):
        run.progress.note(note)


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
                adapter=customer.adapter,
            )
            statuses.append(status)
    return statuses


def _admit(options: AdapterOptions, run: Run) -> "AdmittedAdapter | None":
    if options.adapter is None:
        return None
    from holdback.customers.admission import admit

    with run.claimed():
        return admit(options, run)


def _seal(admitted: "AdmittedAdapter", document: KeysDocument, options: AddOptions | SetOptions) -> list[str]:
    """Returns what to tell the owner once the file is saved."""
    owner, as_is = admitted.owner, options.tuned.as_is
    save = functools.partial(admitted.lora.save, base_name=owner.source.name)
    sealed = seal(document.path, options.name, save, owner.summary.fingerprint, retrained=not as_is)
    document.set(options.name, "adapter", sealed.fields())
    folder = adapters_folder(document.path).absolute() / sealed.name
    what = "their own weights" if as_is else "your own adapter, retrained from theirs,"
    notes = [f"Sealed {what} at a scale of {admitted.scale:g} in {folder}."]
    if as_is:
        notes.append("No test finds a hidden trigger, so a copy by this customer may be untraceable.")
    elif not options.tuned.data.sources:
        notes.append(
            "It was retrained on built-in prompts, and may keep little of their task. Give prompts with --data."
        )
    lora, config_folder = admitted.lora, owner.weights_source.folder.absolute()
    return notes + serving_text(folder, lora.rank, config_folder, converts=not lora.fan_in_fan_out)


def _refuse_second_key(document: KeysDocument, options: AddOptions) -> None:
    entry = document.entries.get(options.name, {})
    if "key" in entry and "revoked" not in entry:
        fix = f"Run `{_command('rotate', options)}`."
        if options.tuned.adapter is not None:
            fix = "Give the same options to `holdback customer set`."
        raise InputError(f"{shown(options.name)} has a key in {document.path} already", fix)


def _refuse_second_secret(document: KeysDocument) -> None:
    """A new one would stand where the backup belongs, and later marks would be drawn from it."""
    marked = [name for name, entry in document.entries.items() if entry.get("copies")]
    if marked and not find_secret("mark", document.path):
        raise InputError(
            f"The secret of the marked copy of {shown(marked[0])} is not in {secrets_folder(document.path)}",
            f"Restore that folder, or set {VARIABLES['mark']} to that secret or, if it is lost, to a long new one.",
        )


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
