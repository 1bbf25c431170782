"""The owner's secrets. Each is in a variable of the environment, or else in a file of the folder `KEYS.secrets`."""

import hashlib
import os
import secrets
import tempfile
from pathlib import Path

from holdback.core.errors import InputError
from holdback.core.files import cannot_write, ignore_in_git
from holdback.dialects.credentials import UPSTREAM_KEY
from holdback.guarding.keys import keys_path

VARIABLES = {"mark": "HOLDBACK_MARK_KEY", "noise": "HOLDBACK_NOISE_KEY", "upstream": UPSTREAM_KEY}
"""By the name of the secret's file."""
_SHORTEST_MARK_SECRET = 16
_LARGEST_BYTES = 4096


def secrets_folder(keys: str | Path | None) -> Path:
    return Path(f"{keys_path(keys)}.secrets")


def find_secret(name: str, keys: str | Path | None) -> str:
    """Empty if there is none."""
    return _in_environment(name) or stored_secret(name, keys)


def stored_secret(name: str, keys: str | Path | None) -> str:
    """Empty if it has no file."""
    path = secrets_folder(keys) / name
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError as error:
        fix = f"Run this as the file's owner, or set {VARIABLES[name]}."
        raise InputError(f"The secret {path} cannot be read ({error.strerror})", fix) from error
    secret = content.decode("utf-8-sig", errors="replace").strip()
    if not secret or len(content) > _LARGEST_BYTES or not _is_plain(secret):
        raise InputError(f"The secret {path} is not one line of ASCII text", "Restore it from your backup.")
    return secret


def mark_secret(keys: str | Path | None) -> str:
    """The secret that marks are drawn from. With None for `keys`, it may be beside `keys.toml` in this folder."""
    variable = VARIABLES["mark"]
    path = secrets_folder(keys) / "mark"
    secret = find_secret("mark", keys)
    if not secret:
        raise InputError(
            f"{variable}, the secret that marks are drawn from, is not set, and there is no {path}",
            "Name your keys file with --keys. If you have no secret yet, `holdback customer add NAME` makes one.",
        )
    origin = variable if _in_environment("mark") else path
    fix = "Give the secret that you marked with. If you have none yet, `holdback customer add NAME` makes one."
    if len(secret) < _SHORTEST_MARK_SECRET:
        raise InputError(f"{origin} is too short: under {_SHORTEST_MARK_SECRET} characters", fix)
    if not _is_plain(secret):
        raise InputError(f"{origin} has characters beyond ASCII, which shells encode differently", fix)
    if origin == variable and stored_secret("mark", keys) not in ("", secret):
        raise InputError(
            f"{variable} is not the secret in {path}, and a mark that is made with one is not found with the other",
            f"Unset {variable}, or name with --keys the keys file that it belongs to.",
        )
    return secret


def secret_id(secret: str) -> str:
    """Tells secrets apart, and gives none away."""
    return hashlib.sha256(b"holdback secret id " + secret.encode()).hexdigest()[:8]


def make_secrets(keys: str | Path | None) -> list[Path]:
    """Writes those that have no file, and returns their paths.

    One that is set in the environment is kept, so that a shell without the variable finds the same.
    """
    folder = secrets_folder(keys)
    missing = [name for name in VARIABLES if not os.path.lexists(folder / name)]
    if "mark" in missing and _in_environment("mark"):
        mark_secret(keys)
    made = []
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        ignore_in_git(folder)
        for name in missing:
            given = _in_environment(name)
            if _is_plain(given):
                _write_new(folder / name, given or secrets.token_hex(32))
                made.append(folder / name)
    except OSError as error:
        raise cannot_write(folder, error) from error
    return made


def _write_new(path: Path, secret: str) -> None:
    """The file appears whole, and for its owner alone. A link never replaces a file, as a rename would."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:
        file.write(secret + "\n")
        file.flush()
        os.fsync(file.fileno())
        os.link(file.name, path)


def _in_environment(name: str) -> str:
    return os.environ.get(VARIABLES[name], "").strip()


def _is_plain(text: str) -> bool:
    return text.isascii() and text.isprintable()
