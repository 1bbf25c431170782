"""The adapters that were admitted, in the folder `KEYS.adapters`. The file of keys holds the digest of each."""

import datetime
import hashlib
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from holdback.core.errors import InputError
from holdback.core.files import cannot_write, ignore_in_git
from holdback.core.options import command_line
from holdback.guarding.keys import Customer, Keys, SealedAdapter, shown

_FILES = ("adapter_config.json", "adapter_model.safetensors")


def adapters_folder(keys: Path) -> Path:
    return Path(f"{keys}.adapters")


def sealed_names(keys: Path) -> set[str]:
    """Of every adapter that was ever admitted, unless its folder was deleted. Its GGUF file may lie beside that."""
    return {path.name for path in adapters_folder(keys).glob("[!.]*") if path.is_dir()}


def seal(
    keys: Path, customer: str, write: Callable[[Path], object], fingerprint: str, retrained: bool
) -> SealedAdapter:
    """`write` saves the adapter as a new folder. Its name ends in its digest, so it never takes another's place."""
    root = adapters_folder(keys)
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        ignore_in_git(root)
        with tempfile.TemporaryDirectory(dir=root, prefix=".partial-") as scratch:
            written = Path(scratch) / "adapter"
            write(written)
            digest = _digest(written)
            name = _name(customer, digest)
            # One of that name is the same adapter, or a damaged copy of it.
            shutil.rmtree(root / name, ignore_errors=True)
            written.rename(root / name)
    except OSError as error:
        raise cannot_write(root, error) from error
    return SealedAdapter(name, digest, fingerprint, datetime.date.today(), retrained)


def sealed_folder(keys: Keys, customer: Customer, fingerprint: str) -> Path:
    """The customer's adapter, if it is unchanged and was admitted for the model of this fingerprint."""
    adapter = customer.adapter
    command = command_line("customer", "set", customer.name, keys=str(keys.path))
    fix = f"Admit it with `{command} --model MODEL --adapter DIR`."
    if adapter is None:
        raise InputError(f"{shown(customer.name)} has no adapter", fix)
    if adapter.model != fingerprint:
        raise InputError(f"The adapter of {shown(customer.name)} was admitted for another model", fix)
    folder = adapters_folder(keys.path) / adapter.name
    try:
        digest = _digest(folder)
    except OSError as error:
        raise InputError(f"The adapter {folder} cannot be read ({error.strerror})", fix) from error
    if digest != adapter.sha256:
        raise InputError(f"The adapter {folder} has changed since it was admitted", fix)
    return folder


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for name in _FILES:
        with (folder / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _name(customer: str, digest: str) -> str:
    """Plain enough for a file, a flag and a request. No two customers share one, even for the same weights."""
    words = re.findall(r"[a-z0-9]+", customer.lower())
    start = "-".join(words)[:32].rstrip("-") or "adapter"
    return f"{start}-{hashlib.sha256(f'{customer} {digest}'.encode()).hexdigest()[:12]}"
