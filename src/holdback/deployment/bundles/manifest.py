"""A bundle's manifest: which split it belongs to, and the checksum of each file."""

import hashlib
import hmac
import json
from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Literal

from holdback.errors import InputError
from holdback.results.codec import decode, to_json
from holdback.results.common import FORMAT_VERSION, ModelSummary, check_format
from holdback.run.files import write_text

MANIFEST_FILE = "holdback.json"
Kind = Literal["public", "private", "adapter"]
_LARGEST_BYTES = 16 * 2**20


@dataclass(frozen=True, kw_only=True)
class File:
    name: str
    bytes: int
    sha256: str


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    kind: Kind
    model: ModelSummary
    config_sha256: str
    private_layers: tuple[int, ...]
    tuned: bool = False
    base: str | None = None
    """In an adapter alone: the `tuning_id` of the public bundle that it was trained on."""
    files: tuple[File, ...] = ()
    unchecked_files: tuple[str, ...] = ()
    """Tokenizer files and the like in a bundle that `save_pretrained` wrote: trainers save those again."""
    secret: str | None = None
    """In a private bundle alone: the digest of its tensors, which seals what the owner makes."""
    seal: str | None = None
    """Shows that these very files were made by someone who holds the private bundle."""

    @property
    def cut(self) -> int:
        return len(self.private_layers)

    @property
    def split_id(self) -> str:
        """The same for both halves and all that is tuned from them. The model's name and sharding do not count."""
        return hashlib.sha256(f"{self.model.fingerprint} {self.config_sha256} {self.cut}".encode()).hexdigest()

    @property
    def tuning_id(self) -> str | None:
        """Tells tuned bundles of one split apart. None for the weights that `split` wrote."""
        return hashlib.sha256(" ".join(file.sha256 for file in self.files).encode()).hexdigest() if self.tuned else None

    def seal_with(self, secret: str) -> str:
        content = [self.kind, self.split_id, self.tuned, self.base, self.unchecked_files, [*map(astuple, self.files)]]
        return hmac.new(secret.encode(), json.dumps(content).encode(), "sha256").hexdigest()


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(folder: Path, manifest: Manifest, names: Iterable[str], sealed_with: str | None) -> Manifest:
    """List the files of these names. This is the last file written, so a folder with a manifest is whole."""
    files = (File(name=name, bytes=(folder / name).stat().st_size, sha256=checksum(folder / name)) for name in names)
    manifest = replace(manifest, files=tuple(sorted(files, key=astuple)), seal=None)
    if sealed_with is not None:
        manifest = replace(manifest, seal=manifest.seal_with(sealed_with))
    write_text(folder / MANIFEST_FILE, to_json(manifest))
    return manifest


def read_manifest(path: Path) -> Manifest:
    try:
        content = json.loads(path.read_bytes()) if path.stat().st_size <= _LARGEST_BYTES else None
        version = content.get("format_version") if isinstance(content, dict) else None
        if type(version) is not int:
            raise ValueError("it has no format_version")
        check_format(path, version)
        manifest = decode(Manifest, content)
        _check(manifest)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error})", "Copy or download the bundle again.") from error
    return manifest


def _check(manifest: Manifest) -> None:
    if manifest.private_layers != tuple(range(manifest.cut)) or not 0 < manifest.cut <= manifest.model.depth:
        raise ValueError("private_layers is not a prefix of the model")
    if (manifest.kind == "private") != (manifest.secret is not None):
        raise ValueError("a private bundle has a secret, and no other has")
    for name in (*(file.name for file in manifest.files), *manifest.unchecked_files):
        if name.startswith("/") or ".." in name.split("/") or not name.isprintable() or set(name) & set("\\:"):
            raise ValueError("it lists a file outside its folder")
